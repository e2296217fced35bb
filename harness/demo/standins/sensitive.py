"""Gives a small model's pictures the PSNR scale that is reported for FLUX, Wan and H3.

A large picture holds thousands of details that each fall one way or the other, so its squared error
grows about as the latent's error does, and not as its square. This imitates that with a texture
that depends roughly on each pixel's value. It changes the scale and the spread of the scores, and
does not make sampling itself any harder.
"""

import math
from typing import Any

import torch

LEVELS, REACH, STRENGTH = 2**16, 0.04, 0.11  # The texture is unrelated between values REACH apart.
SPREAD_DB = 4.5  # Pictures differ by up to this much either way in how much texture they have.


def _texture() -> torch.Tensor:
    """Returns a path of an Ornstein-Uhlenbeck process over the values from 0 to 1."""
    noise = torch.randn(LEVELS, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    decay = torch.exp(-torch.arange(LEVELS) / (REACH * LEVELS)).double()
    path = torch.fft.irfft(torch.fft.rfft(noise) * torch.fft.rfft(decay))
    return ((path - path.mean()) / path.std()).float()


TEXTURE = _texture()


def sensitive(pictures: torch.Tensor) -> torch.Tensor:
    """Takes and returns values from 0 to 1, whose last axes are height, width and colour."""
    pictures = pictures.clamp(0, 1)
    phase = 4 * math.pi * pictures.mean((-3, -2, -1), keepdim=True) * 3
    strength = STRENGTH * 10 ** (SPREAD_DB * phase.sin() / 20)
    texture = TEXTURE.to(pictures.device)[(pictures * (LEVELS - 1)).round().long()]
    return (0.25 + pictures / 2 + strength * texture).clamp(0, 1)


class SensitiveAutoencoder:
    def __init__(self, own: Any) -> None:
        self.encode, self._decode = own.encode, own.decode

    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        return sensitive(self._decode(latent))
