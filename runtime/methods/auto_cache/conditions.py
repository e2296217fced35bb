"""Describes a sampling job in a profile's terms."""

import hashlib

import numpy as np
import torch

from ....cache_backends.profiles.bands import SAMPLE_SIZE, Bands
from ....cache_backends.profiles.profile import Conditions, DoesNotFit
from ...models.registry import model_name
from ...sampling.job import SamplingJob
from ...sampling.streams import all_conds

MOST_EVALUATIONS = 150  # The file grows with their square, and planning faster still.


def response_of(job: SamplingJob) -> np.ndarray:
    """Raises `DoesNotFit` for a sampler that no profile can serve."""
    rehearsal, sampler = job.rehearsal, job.schedule.sampler
    if rehearsal.adds_noise:
        raise DoesNotFit(
            f"{sampler} adds fresh noise at every step, which no earlier step can foretell. "
            "Use a sampler such as euler"
        )
    if rehearsal.response is None:
        raise DoesNotFit(f"forecasts cannot be corrected under {sampler}. Use one such as euler")
    if not 2 < len(rehearsal.schedule) <= MOST_EVALUATIONS:
        raise DoesNotFit(
            f"this run has {len(rehearsal.schedule)} evaluations, and a profile serves from 3 to "
            f"{MOST_EVALUATIONS}"
        )
    return rehearsal.response


def bands_of(job: SamplingJob) -> Bands:
    return Bands(job.packed_shapes, job.mask)


def conditions_of(job: SamplingJob) -> Conditions:
    schedule, model = job.rehearsal.schedule, job.guider.inner_model
    end_sigma = job.schedule.sigmas[-1]
    scale = np.interp(end_sigma, [0, schedule.sigmas[-1]], [1, schedule.scales[-1]])
    guidance = all_conds(job.guider)[0].get("guidance") if all_conds(job.guider) else None
    return Conditions(
        model=model_name(model),
        parameters=sum(weight.numel() for weight in model.diffusion_model.parameters()),
        file=job.file_name,
        sampler=job.schedule.sampler,
        times=tuple(schedule.times.round(6).tolist()),
        end_time=round(end_sigma / float(scale), 6),
        restarts=schedule.restarts,
        cfg=_number(job.cfg),
        guidance=_number(guidance),
        bands=len(bands_of(job)),
        parts=2 if any(job.rehearsal.hooks) else 1,
        steps=job.schedule.steps,
    )


def run_hash(job: SamplingJob) -> str:
    """Hashes samples of the prompts and of the sampler's inputs. Neither can be had back."""
    prompts = (cond.get("cross_attn") for cond in all_conds(job.guider))
    digest = hashlib.sha256()
    for tensor in (job.noise, job.latent_image, *prompts):
        if torch.is_tensor(tensor):
            values = tensor.flatten()[:: 1 + tensor.numel() // SAMPLE_SIZE]
            digest.update(values.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _number(value: object) -> float | None:
    return round(float(value), 4) if isinstance(value, int | float) else None
