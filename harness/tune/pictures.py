"""A sweep's plot and contact sheet."""

import math
import textwrap
from itertools import islice
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ..media.fidelity import frames_of
from .findings import frontier
from .sweep import Score
from .variants import AUTO, METHODS, PROFILE, SPEED_UP

TILE, CAPTION, COLUMNS = 256, 76, 6


def plot(scores: list[Score], title: str) -> Figure:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (measure, label) in zip(
        figure.subplots(1, 2), (("psnr", "PSNR (dB)"), ("ssim", "SSIM")), strict=True
    ):
        for index, (method, marker) in enumerate(zip(METHODS, "ho*s^vDPX", strict=True)):
            points = [
                (s.speedup, getattr(s, measure))
                for s in scores
                if s.variant.method == method and s.work_ratio > 1
            ]
            if points:
                style = {"color": f"C{index}", "marker": marker}
                axes.scatter(*zip(*points, strict=True), alpha=0.3, s=16, **style)
                width = 3 if method in (SPEED_UP, AUTO, PROFILE) else 1.2
                line = zip(*frontier(points), strict=True)
                axes.plot(*line, label=method, linewidth=width, **style)
        axes.set(
            xlabel="Wall-clock speed-up of sampling", ylabel=f"{label} against the uncached run"
        )
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    return figure


def contact_sheet(uncached: Path, scores: list[Score]) -> Image.Image:
    """Tiles each variant's first picture, or its video's middle frame, slowest variant first."""
    tiles = [(uncached, "Uncached")] + [
        (s.picture, f"{s.speedup:.2f}x, {s.psnr:.1f} dB: {s.variant}")
        for s in sorted(scores, key=lambda s: s.speedup)
        if s.picture
    ]
    sheet = Image.new(
        "RGB", (COLUMNS * TILE, math.ceil(len(tiles) / COLUMNS) * (TILE + CAPTION)), "white"
    )
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for index, (path, caption) in enumerate(tiles):
        left, top = index % COLUMNS * TILE, index // COLUMNS * (TILE + CAPTION)
        middle = next(islice(frames_of(path), sum(1 for _ in frames_of(path)) // 2, None))
        tile = ImageOps.contain(Image.fromarray(middle), (TILE - 4, TILE - 4))
        sheet.paste(tile, (left + 2, top + 2))
        draw.text((left + 4, top + TILE), textwrap.fill(caption, 36), "black", font)
    return sheet
