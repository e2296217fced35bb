"""The demo's picture: a row for each workflow, uncached on the left and cached on the right."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .comparison import Comparison

TILE, TILES, MARGIN, CAPTION = 128, 4, 16, 44


def side_by_side(comparisons: list[Comparison]) -> Image.Image:
    half, row = TILE * TILES + MARGIN, CAPTION + TILE + MARGIN
    sheet = Image.new("RGB", (2 * half + MARGIN, row * len(comparisons) + MARGIN), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for index, c in enumerate(comparisons):
        top = MARGIN + index * row
        draw.text((MARGIN, top), f'{c.name} on the demo model: "{c.text}"', "black", font)
        captions = ("uncached", f"cached: {c.speedup:.2f}x faster, {c.psnr:.1f} dB")
        for column, side in enumerate((c.uncached, c.cached)):
            left = MARGIN + column * half
            draw.text(
                (left, top + 22), f"{captions[column]}, {side.milliseconds:.0f} ms", "#555", font
            )
            for slot, frame in enumerate(np.linspace(0, len(side.frames) - 1, TILES).round()):
                tile = Image.fromarray(side.frames[int(frame)]).resize((TILE, TILE))
                sheet.paste(tile, (left + slot * TILE, top + CAPTION))
    return sheet
