"""The demo models' VAE: the 16 lowest DCT coefficients of each 8 x 8 patch."""

import math

import torch
import torch.nn.functional as F

PATCH = 8
FRAMES_PER_LATENT = 4
_LUMA = [(0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (2, 0), (1, 2), (2, 1), (0, 3), (3, 0)]
_CHROMA = _LUMA[:3]


def _basis() -> tuple[torch.Tensor, torch.Tensor]:
    """Returns orthonormal filters, and gains that bring their outputs near unit variance."""
    centres = (torch.arange(PATCH) + 0.5) * math.pi / PATCH
    planes = [((1.0, 1.0, 1.0), _LUMA), ((1.0, 0.0, -1.0), _CHROMA), ((1.0, -2.0, 1.0), _CHROMA)]
    filters, gains = [], []
    for colour, frequencies in planes:
        for u, v in frequencies:
            wave = torch.outer(torch.cos(u * centres), torch.cos(v * centres))
            kernel = torch.tensor(colour)[:, None, None] * wave
            filters.append(kernel / kernel.norm())
            gains.append(0.3 if u + v == 0 else 1.0)
    return torch.stack(filters), torch.tensor(gains)[:, None, None]


def encode(images: torch.Tensor) -> torch.Tensor:
    """Encodes (N, H, W, 3) images in 0..1 as (N, 16, H / 8, W / 8) latents."""
    filters, gains = _basis()
    return F.conv2d(images.movedim(-1, 1) * 2 - 1, filters, stride=PATCH) * gains


def decode(latents: torch.Tensor) -> torch.Tensor:
    filters, gains = _basis()
    images = F.conv_transpose2d(latents / gains, filters, stride=PATCH)
    return ((images + 1) / 2).clamp(0, 1).movedim(1, -1)


def encode_video(frames: torch.Tensor) -> torch.Tensor:
    """Encodes every fourth frame of (T, H, W, 3), giving (16, 1 + (T - 1) / 4, H / 8, W / 8)."""
    return encode(frames[::FRAMES_PER_LATENT]).movedim(0, 1)


def decode_video(latent: torch.Tensor) -> torch.Tensor:
    size = ((latent.shape[1] - 1) * FRAMES_PER_LATENT + 1, *latent.shape[2:])
    frames = F.interpolate(latent[None], size, mode="trilinear", align_corners=True)[0]
    return decode(frames.movedim(1, 0))
