"""Scores a few fast runs against their plain run, on Measure Fidelity's scale, and cheaply."""

import numpy as np
import torch
from comfy.sd import VAE

from ....cache_backends import similarity
from ....cache_backends.profiles.bands import Bands
from ....cache_backends.profiles.trials import HIGHEST_DB, track_psnrs
from ...blocks.memory import free_sampling_memory
from ...sampling.job import SamplingJob
from . import pictures

LATENT_FRAMES = 3  # Only this many of a video's are decoded.


class Scorer:
    def __init__(
        self, job: SamplingJob, vae: VAE | None, plain: torch.Tensor, denoised: torch.Tensor | None
    ) -> None:
        """A sampler that leaves noise in its result must give its last `denoised` latent.

        Its errors are then added to that, as if later steps passed all of them into the picture.
        """
        self._job, self._vae, self._plain = job, vae, plain
        self._base = plain if denoised is None else denoised
        self._bands, shape = Bands(job.packed_shapes, None), job.packed_shapes[0]
        first = max(0, (shape[2] - LATENT_FRAMES) // 2) if len(shape) == 5 else None
        self._frames = None if first is None else slice(first, first + LATENT_FRAMES)
        free_sampling_memory()
        self._wanted = self._decoded(self._base)

    def decibels(self, fast: torch.Tensor) -> tuple[float, ...]:
        """Returns each picture's PSNR, or its sound's where that is worse.

        What a mask protects cannot go wrong, so the error counts only where it can.
        """
        error = fast - self._plain
        tracks = track_psnrs(self._bands, self._base, self._base + error).numpy()
        if self._wanted is not None and (found := self._decoded(self._base + error)) is not None:
            pairs = zip(self._wanted, found, strict=True)
            tracks[0] = np.array([similarity.psnr(*pair) for pair in pairs]) - self._elsewhere(
                error
            )
        if self._job.mask is not None:
            free = [track.square().mean((1, 2)) for track in self._bands.tracks(self._job.mask)]
            shares = torch.stack(free).cpu().numpy()
            tracks += 10 * np.log10(np.where(shares > 0, shares, 1))
        return tuple(round(float(each), 2) for each in tracks.min(0).clip(0, HIGHEST_DB))

    def _decoded(self, latent: torch.Tensor) -> np.ndarray | None:
        if self._vae is None:
            return pictures.previewed(self._job, latent, self._frames)
        return pictures.decoded(self._job, latent, self._vae, self._frames)

    def _elsewhere(self, error: torch.Tensor) -> np.ndarray | float:
        """Returns how many dB larger the error is in the whole video than in the decoded frames."""
        if self._frames is None:
            return 0.0
        whole, part = (
            pictures.picture_part(self._job, error, frames).square().flatten(1).mean(1) + 1e-30
            for frames in (None, self._frames)
        )
        return 10 * (whole / part).log10().numpy()
