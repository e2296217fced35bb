"""The demo's picture: a row for each workflow, uncached, cached, and its rivals."""

from PIL import Image, ImageDraw, ImageFont

from .comparison import Comparison
from .pretrained import CREDIT
from .swap import SIZES

TILE, TILES, MARGIN, CAPTION = 160, 3, 16, 44


def side_by_side(comparisons: list[Comparison]) -> Image.Image:
    third, row = TILE * TILES + MARGIN, CAPTION + TILE + MARGIN
    columns = 3 + any(c.easycache for c in comparisons)
    sheet = Image.new("RGB", (columns * third + MARGIN, row * len(comparisons) + MARGIN), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for index, c in enumerate(comparisons):
        top = MARGIN + index * row
        about = CREDIT if c.case.pretrained else f'"{c.text}"'
        draw.text((MARGIN, top), f"{c.case}: {about}", "black", font)
        steps = c.fewer_steps.run["settings"]["steps"]
        sides = {
            f"uncached: {c.uncached.milliseconds:.0f} ms": c.uncached,
            f"cached: {c.speedup:.2f}x faster, {c.psnr(c.cached):.1f} dB": c.cached,
            f"{steps} plain steps: {c.psnr(c.fewer_steps):.1f} dB": c.fewer_steps,
        }
        if c.easycache:
            sides[f"EasyCache, {c.easycache.work} calls: {c.psnr(c.easycache):.1f} dB"] = (
                c.easycache
            )
        for column, (caption, side) in enumerate(sides.items()):
            left = MARGIN + column * third
            draw.text((left, top + 22), caption, "#555", font)
            is_video = len(side.run["settings"]["latent_shape"]) == 5
            stride = SIZES["wan"]["length"] // (TILES - 1) if is_video else 1  # first, middle, last
            for slot, frame in enumerate(side.frames[::stride][:TILES]):
                tile = Image.fromarray(frame).resize((TILE, TILE))
                sheet.paste(tile, (left + slot * TILE, top + CAPTION))
    return sheet
