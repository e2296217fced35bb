"""The demo's picture: a row for each workflow, uncached on the left and cached on the right."""

from PIL import Image, ImageDraw, ImageFont

from .comparison import Comparison
from .swap import SIZES

TILE, TILES, MARGIN, CAPTION = 160, 3, 16, 44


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
            is_video = len(side.run["settings"]["latent_shape"]) == 5
            stride = SIZES["wan"]["length"] // (TILES - 1) if is_video else 1  # first, middle, last
            for slot, frame in enumerate(side.frames[::stride][:TILES]):
                tile = Image.fromarray(frame).resize((TILE, TILE))
                sheet.paste(tile, (left + slot * TILE, top + CAPTION))
    return sheet
