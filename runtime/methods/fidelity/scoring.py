"""Scores a few fast runs against a better run, on Measure Fidelity's scale, and cheaply."""

from dataclasses import dataclass

import numpy as np
import torch
from comfy.sd import VAE

from ....cache_backends import similarity
from ....cache_backends.deciding.records import SCORED_PICTURES
from ....cache_backends.profiles.bands import HIGHEST_DB, Bands
from ...blocks.memory import free_sampling_memory
from ...sampling.job import SamplingJob
from . import pictures

LATENT_FRAMES, TILE_PIXELS = 3, 512  # No more than this is decoded at a time.


@dataclass(frozen=True)
class Fidelity:
    decibels: tuple[float, ...]  # Each picture has its PSNR, or its sound's where that is worse.
    detail: float | None


def fidelities(
    job: SamplingJob, vae: VAE | None, base: torch.Tensor, errors: list[torch.Tensor]
) -> tuple[list[Fidelity], pictures.NoPicture | None]:
    """Scores `base` plus each error. Also returns why it had to judge the latent, if it had to.

    What a mask protects cannot go wrong, so an error counts only where it can.
    """
    mask = torch.ones_like(base) if job.mask is None else job.mask.cpu().expand_as(base)
    base, mask, *errors = (each[:SCORED_PICTURES] for each in (base, mask, *errors))
    shapes = [(len(base), *shape[1:]) for shape in job.packed_shapes]
    bands, latents = Bands(shapes, None), [base, *(base + each for each in errors)]
    free = np.array([track.square().mean((1, 2)).numpy() for track in bands.tracks(mask)])
    frames, elsewhere = _typical_frames(job, errors, float(free[0].mean()))
    tracks = np.array([bands.psnrs(base, each).numpy() for each in latents[1:]])
    details: list[float | None] = [None] * len(errors)
    free_sampling_memory()
    try:
        wanted, *found = pictures.pictures_of(job, latents, vae, frames, TILE_PIXELS)
        psnrs = [[similarity.psnr(*pair) for pair in zip(wanted, f, strict=True)] for f in found]
        tracks[:, 0], cause = np.array(psnrs) - elsewhere, None
        sharp = similarity.detail(wanted)
        details = [round(similarity.detail(each) / sharp, 3) if sharp else None for each in found]
    except pictures.NoPicture as why:
        cause = pictures.NoPicture(str(why), why.is_fault)  # Its traceback holds tensors.
    decibels = (tracks + 10 * np.log10(np.where(free > 0, free, 1))).min(1).clip(0, HIGHEST_DB)
    rounded = (tuple(round(float(each), 2) for each in row) for row in decibels)
    return [Fidelity(*pair) for pair in zip(rounded, details, strict=True)], cause


def _typical_frames(
    job: SamplingJob, errors: list[torch.Tensor], free: float
) -> tuple[slice | None, np.ndarray | float]:
    """Finds the frames of a video whose error is most like that of its `free` share.

    Also returns how many dB larger each error is in the whole video, as (errors, pictures).
    """
    shape = job.packed_shapes[0]
    if len(shape) < 5 or shape[2] <= LATENT_FRAMES:
        return None, 0.0
    tracks = (pictures.picture_part(job, each, None) for each in errors)
    squares = torch.stack([each.square().mean((1, 3, 4)) for each in tracks]).double() + 1e-30
    ratios = squares.mean(-1, True) / squares.unfold(-1, LATENT_FRAMES, 1).mean(-1)
    first = int((ratios / free).log().abs().mean((0, 1)).argmin())
    return slice(first, first + LATENT_FRAMES), 10 * ratios[..., first].log10().numpy()
