"""The demo models' training data: a coloured shape over a textured ground."""

import random

import torch
import torch.nn.functional as F

from .standins.words import KINDS

RGB = {
    "red": (0.9, 0.1, 0.1),
    "yellow": (0.95, 0.9, 0.1),
    "blue": (0.1, 0.15, 0.95),
    "white": (0.95, 0.95, 0.95),
    "purple": (0.6, 0.1, 0.75),
    "orange": (0.95, 0.5, 0.05),
    "grass": (0.2, 0.5, 0.2),
    "sand": (0.72, 0.64, 0.48),
    "water": (0.2, 0.52, 0.62),
    "slate": (0.22, 0.23, 0.27),
}
HEADINGS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}


def outline(shape: str, x: torch.Tensor, y: torch.Tensor, radius: float) -> torch.Tensor:
    """Returns the signed distance to the shape's edge, which is negative inside."""
    if shape == "ball":
        return torch.hypot(x, y) - radius
    if shape == "box":
        return torch.maximum(x.abs(), y.abs()) - 0.85 * radius
    if shape == "pyramid":
        return torch.maximum(0.866 * x.abs() - 0.5 * y, y) - 0.65 * radius
    return (torch.hypot(x, y) - 0.8 * radius).abs() - 0.28 * radius


def draw(size: int, frames: int) -> tuple[str, torch.Tensor]:
    """Returns a random prompt and its (frames, size, size, 3) picture."""
    colour, shape, ground, motion = (random.choice(kind) for kind in KINDS)
    radius = 0.5 + 0.06 * torch.rand(()).item()
    centre = (torch.rand(2) - 0.5) * (0.4 if frames == 1 else 0.15)
    travel = torch.linspace(-0.35, 0.35, frames) if frames > 1 else torch.zeros(1)
    path = centre + travel[:, None] * torch.tensor(HEADINGS[motion])
    axis = torch.linspace(-1, 1, size)
    x = axis[None, None, :] - path[:, 0, None, None]
    y = axis[None, :, None] - path[:, 1, None, None]
    cover = (0.5 - outline(shape, x, y, radius) * size / 6).clamp(0, 1)[..., None]
    texture = F.interpolate(torch.randn(1, 1, 6, 6), size, mode="bicubic")[0, 0, ..., None]
    background = torch.tensor(RGB[ground]) + 0.05 * texture
    picture = torch.lerp(background, torch.tensor(RGB[colour]), cover).clamp(0, 1)
    return f"{colour} {shape} {ground} {motion if frames > 1 else ''}", picture
