"""Makes a denoiser of 32 px pictures sample as a model of a large picture or a video does.

The coarse shapes of a large picture hold so much variance that they are decided in the first few
steps. Small models lack that, so they need their evaluations elsewhere than FLUX and Wan do.

Here the lowest 32 x 32 cosine frequencies of a latent are the small model's picture, scaled so that
the latent has about unit variance. All finer frequencies are Gaussian, with an exact denoiser. They
do not depend on the coarse shapes, as real detail does, so pictures are scored through
`sensitive.py`. A side of 128 stands for 1024 px.
"""

import math
from functools import cache

import torch
from comfy.model_patcher import ModelPatcher

from .pixel_models import NoisePredictor, pixel_model

COARSE, SIDE = 32, 128
FIRST_T = 0.9975  # Nearer to 1, the division by 1 - t magnifies the network's own errors.
SHIFT, VIDEO_SHIFT = 3.16, 8.0  # They are FLUX's at 1024 px, and Wan's.
FINE_VARIANCES = (0.5, 0.2, 0.05)  # They are each channel's, at `FINE_FREQUENCY`.
FINE_FREQUENCY, FINE_IN_PIXELS = 48, 0.25
MOTION = 0.5  # The first frequency in time has this share of the still picture's spread.


@cache
def _cosines(length: int) -> torch.Tensor:
    """Returns the orthonormal DCT-II matrix."""
    at = torch.arange(length, dtype=torch.float64)
    rows = torch.cos(math.pi * at[:, None] * (at + 0.5) / length)
    return (rows / rows.norm(dim=1, keepdim=True)).float()


def _spectrum(x: torch.Tensor) -> torch.Tensor:
    down, across = (_cosines(length).to(x) for length in x.shape[-2:])
    return down @ x @ across.T


def _picture(spectrum: torch.Tensor) -> torch.Tensor:
    down, across = (_cosines(length).to(spectrum) for length in spectrum.shape[-2:])
    return down.T @ spectrum @ across


class LargePicture(torch.nn.Module):
    def __init__(self, small: NoisePredictor) -> None:
        super().__init__()
        self.small = small

    def forward(self, x: torch.Tensor, sigma: torch.Tensor, prompt: torch.Tensor) -> torch.Tensor:
        if min(x.shape[-2:]) < COARSE:
            raise ValueError(f"The large picture needs a width and a height of {COARSE} or more.")
        spectrum, (height, width), level = _spectrum(x), x.shape[-2:], sigma.view(-1, 1, 1, 1)
        frequency = torch.hypot(torch.arange(height)[:, None].float(), torch.arange(width).float())
        variance = torch.tensor(FINE_VARIANCES)[:, None, None] * FINE_FREQUENCY / frequency.clamp(1)
        noise = spectrum * (level / (level**2 + variance.to(x)))
        gain = 2 * math.sqrt(height * width) / COARSE
        coarse = _picture(spectrum[..., :COARSE, :COARSE]) / gain
        noise[..., :COARSE, :COARSE] = _spectrum(self.small(coarse, sigma / gain, prompt))
        return _picture(noise)


class Video(torch.nn.Module):
    """Each cosine frequency in time is a picture of its own, and the slowest are the strongest."""

    def __init__(self, still: NoisePredictor) -> None:
        super().__init__()
        self.still = still

    def forward(self, x: torch.Tensor, sigma: torch.Tensor, prompt: torch.Tensor) -> torch.Tensor:
        batch, frames = x.shape[0], x.shape[2]
        gains = torch.tensor([1.0, *(MOTION / speed for speed in range(1, frames))]).to(x)
        gains *= math.sqrt(frames) / gains.norm()
        cosines = _cosines(frames).to(x)
        pictures = torch.einsum("ft,bcthw->bfchw", cosines / gains[:, None], x).flatten(0, 1)
        levels, prompts = (sigma[:, None] / gains).flatten(), prompt.repeat_interleave(frames, 0)
        noise = self.still(pictures, levels, prompts).unflatten(0, (batch, frames))
        return torch.einsum("ft,bfchw->bcthw", cosines, noise)


def large_model(small: NoisePredictor, kind: str = "flow") -> ModelPatcher:
    return pixel_model(LargePicture(small), kind, FIRST_T, SHIFT)


def video_model(small: NoisePredictor) -> ModelPatcher:
    return pixel_model(Video(LargePicture(small)), "flow", FIRST_T, VIDEO_SHIFT)


class LargeAutoencoder:
    """Its pictures have the latent's size."""

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        return _rescaled(pixels.movedim(-1, 1) * 2 - 1, -1)

    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        return ((_rescaled(latent.float().cpu(), 1) + 1) / 2).clamp(0, 1).movedim(1, -1)


def _rescaled(x: torch.Tensor, power: int) -> torch.Tensor:
    gains = torch.full(x.shape[-2:], FINE_IN_PIXELS)
    gains[:COARSE, :COARSE] = 0.5
    return _picture(_spectrum(x) * gains**power)
