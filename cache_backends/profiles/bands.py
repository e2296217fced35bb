"""The bands of a latent, each of which gets weights of its own.

A latent has one track, or two where video and audio are packed together. In a track, a channel's
mean moves quite unlike its detail, most of all under CFG. So each track gives two bands, its
detail and then its means, and the bands add up to the latent.
"""

import math
from collections.abc import Sequence

import torch

SAMPLE_SIZE = 32768  # This many of a band's values stand for it in inner products.
HIGHEST_DB = 80.0  # It stands for equal latents.


class Bands:
    def __init__(self, shapes: Sequence[Sequence[int]], mask: torch.Tensor | None) -> None:
        """`shapes` are the tracks'. Only what `mask` leaves free counts."""
        # The means are over the picture's two axes, or over a sound's one.
        self._shapes = [
            (shape[0], -1, math.prod(shape[-2:]) if len(shape) > 3 else shape[-1])
            for shape in shapes
        ]
        self._sizes = [math.prod(shape[1:]) for shape in shapes]
        self._masks = None if mask is None else self.tracks(mask)
        self._chosen: list[torch.Tensor] = []

    def __len__(self) -> int:
        return 2 * len(self._shapes)

    def tracks(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Returns each track as (batch, channels and frames, values)."""
        pieces = x.flatten(1).split(self._sizes, dim=1)
        return [piece.reshape(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]

    def psnrs(self, plain: torch.Tensor, fast: torch.Tensor) -> torch.Tensor:
        """Returns PSNRs of the latent against each picture's own range, as (tracks, pictures)."""
        figures = []
        for wanted, found in zip(self.tracks(plain), self.tracks(fast), strict=True):
            peak = wanted.amax((1, 2)) - wanted.amin((1, 2))
            figures.append(10 * (peak**2 / (found - wanted).square().mean((1, 2))).log10())
        return torch.stack(figures).nan_to_num(HIGHEST_DB).clamp(0, HIGHEST_DB)

    def split(self, x: torch.Tensor) -> list[torch.Tensor]:
        bands = []
        for index, track in enumerate(self.tracks(x)):
            if self._masks is None:
                means = track.mean(-1, keepdim=True)
            else:
                mask = self._masks[index]
                means = (track * mask).sum(-1, True) / mask.sum(-1, True).clamp(min=1e-6)
            bands += [track - means, means]
        return bands

    def join(self, bands: list[torch.Tensor], shape: Sequence[int]) -> torch.Tensor:
        tracks = [(a + b).flatten(1) for a, b in zip(bands[::2], bands[1::2], strict=True)]
        return (tracks[0] if len(tracks) == 1 else torch.cat(tracks, dim=1)).view(*shape)

    def sample(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the same few values every time, on the CPU: (tensors, values) for each band."""
        rows = []
        for bands in map(self.split, tensors):
            self._chosen = self._chosen or [self._choose(i, band) for i, band in enumerate(bands)]
            pairs = zip(bands, self._chosen, strict=True)
            rows.append(torch.cat([band.flatten()[at] for band, at in pairs]))
        return list(torch.stack(rows).cpu().split(list(map(len, self._chosen)), dim=1))

    def _choose(self, index: int, band: torch.Tensor) -> torch.Tensor:
        free = torch.arange(band.numel(), device=band.device)
        if self._masks is not None:
            mask = self._masks[index // 2]
            mask = mask.amax(-1) if index % 2 else mask
            free = free[mask.flatten() >= mask.max() / 2]
        if len(free) <= SAMPLE_SIZE:
            return free
        generator = torch.Generator().manual_seed(0)
        return free[torch.randint(len(free), (SAMPLE_SIZE,), generator=generator).to(free.device)]
