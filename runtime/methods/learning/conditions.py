"""Describes a sampling job in the terms of what is learned."""

import hashlib
import math

import numpy as np
import torch

from ....cache_backends.learning.records import SKETCH_SIZE, Job, Picture, Recipe, Sketch
from ....cache_backends.profiles.bands import SAMPLE_SIZE, Bands
from ....cache_backends.profiles.profile import WITH_NOISE, Conditions, DoesNotFit
from ...models.registry import model_name
from ...sampling.job import SamplingJob
from ...sampling.plan import KEY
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
        sampler=job.schedule.sampler + WITH_NOISE * (job.rehearsal.response is None),
        times=tuple(schedule.times.round(6).tolist()),
        end_time=round(end_sigma / float(scale), 6),
        restarts=schedule.restarts,
        cfg=_number(job.cfg),
        guidance=_number(guidance),
        bands=len(bands_of(job)),
        parts=2 if any(job.rehearsal.hooks) else 1,
        steps=job.schedule.steps,
    )


def job_of(job: SamplingJob, conditions: Conditions, *more_extras: object) -> Job:
    size = round(math.log2(job.noise[0].numel()), 2)
    return Job.of(conditions, size, _hash(_extras(job), conditions.restarts, *more_extras))


def picture_of(job: SamplingJob, described: Job, target: float) -> Picture:
    """Returns the picture that this job will make, as if by the plain run."""
    prompts = (cond.get("cross_attn") for cond in all_conds(job.guider))
    # ComfyUI draws noise on the CPU, whose kinds differ in the last bits.
    noise = (job.noise.flatten()[:64] > 0).tolist(), job.seed, tuple(job.noise.shape)
    settings = described.model_dump(include={"sampler", "evaluations"}), _number(job.cfg)
    times = [round(each, 3) for each in (described.start, described.middle, described.end)]
    return Picture(
        job=described,
        key=_hash(noise, settings, times, _extras(job), target),
        prompt=_sketch(*prompts),
        image=_sketch(job.latent_image),
        recipe=Recipe(kind="plain", evaluations=described.evaluations),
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


def _extras(job: SamplingJob) -> list[object]:
    """Lists what else shapes the model's answers, in a form that holds on another machine."""
    patcher, conds = job.guider.model_patcher, all_conds(job.guider)
    options = patcher.model_options.get("transformer_options", {})
    names = [*patcher.model_options, *options, *options.get("patches", ())]
    names += (key for wrappers in patcher.wrappers.values() for key in wrappers)
    names += (name for cond in conds for name in cond)
    controls = [cond["control"] for cond in conds if cond.get("control")]
    free = 1.0 if job.mask is None else float(job.mask.float().square().mean())
    sampler_options = getattr(job.sampler, "extra_options", {}).items()
    return [
        type(job.guider).__name__,
        sorted({str(name) for name in names} - {KEY}),
        [(type(each).__name__, round(each.strength, 1)) for each in controls],
        round(math.log2(max(free, 1e-9)) - 0.4),
        sorted((k, v) for k, v in sampler_options if isinstance(v, int | float | str)),
        len(patcher.patches),
        [_patch(*patch) for patch in patcher.patches.get(min(patcher.patches, default=""), ())],
    ]


def _patch(strength: float, patch: object, *_: object) -> tuple[float, list[bool]]:
    """Tells one LoRA from another by the signs of a few of its values."""
    tensors = (each for each in getattr(patch, "weights", ()) if torch.is_tensor(each))
    return round(strength, 1), (next(tensors, torch.zeros(1)).flatten()[:32].float() > 0).tolist()


def _sketch(*tensors: object) -> Sketch:
    total = np.zeros(SKETCH_SIZE)
    for seed, tensor in enumerate(tensors):
        if torch.is_tensor(tensor) and tensor.ndim > 1 and tensor.numel():
            # A text encoder has a few huge values, which would hide the others.
            means = tensor.float().nan_to_num(0, 0, 0).asinh().mean(-2).flatten()
            few = means[:: 1 + len(means) // SAMPLE_SIZE].cpu().numpy()
            total += np.random.RandomState(seed).standard_normal((SKETCH_SIZE, len(few))) @ few
    return tuple(float(f"{value:.4g}") for value in total)


def _hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


def _number(value: object) -> float | None:
    return round(float(value), 4) if isinstance(value, int | float) else None
