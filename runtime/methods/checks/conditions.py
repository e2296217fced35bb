"""Describes a sampling job in the terms of what is learned."""

import math

import numpy as np

from ....cache_backends.deciding.records import Settings
from ....cache_backends.profiles.bands import Bands
from ....cache_backends.profiles.profile import WITH_NOISE, Conditions, DoesNotFit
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
    schedule, model = job.rehearsal.schedule, job.guider.model_patcher.model
    network = model.diffusion_model  # Under TensorRT it is no torch module.
    end_sigma = job.schedule.sigmas[-1]
    scale = np.interp(end_sigma, [0, schedule.sigmas[-1]], [1, schedule.scales[-1]])
    guidance = all_conds(job.guider)[0].get("guidance") if all_conds(job.guider) else None
    return Conditions(
        model=model_name(model),
        parameters=sum(each.numel() for each in getattr(network, "parameters", list)()),
        file=job.file_name,
        sampler=job.schedule.sampler + (WITH_NOISE if job.rehearsal.response is None else ""),
        times=tuple(schedule.times.round(6).tolist()),
        end_time=round(end_sigma / float(scale), 6),
        restarts=schedule.restarts,
        cfg=_number(job.cfg),
        guidance=_number(guidance),
        bands=len(bands_of(job)),
        parts=2 if any(job.rehearsal.hooks) else 1,
        steps=job.schedule.steps,
    )


def settings_of(job: SamplingJob, conditions: Conditions) -> Settings:
    return Settings.of(conditions, round(math.log2(job.noise[0].numel()), 2))


def _number(value: object) -> float | None:
    return round(float(value), 4) if isinstance(value, int | float) else None
