"""The fingerprints by which the pictures of versions 1 and 2 are known after their migration."""

import hashlib
import math

import numpy as np
import torch

from ....cache_backends.deciding.records import SKETCH_SIZE, Fingerprint, Settings
from ....cache_backends.profiles.bands import SAMPLE_SIZE
from ...sampling.job import SamplingJob
from ...sampling.plan import KEY
from ...sampling.streams import all_conds
from .migration import fingerprint_1


def old_fingerprints(job: SamplingJob, settings: Settings, target: float) -> list[Fingerprint]:
    prompts = [cond.get("cross_attn") for cond in all_conds(job.guider)]
    noise = (job.noise.flatten()[:64] > 0).tolist(), job.seed, tuple(job.noise.shape)
    cfg = round(float(job.cfg), 4) if isinstance(job.cfg, int | float) else None
    named = settings.model_dump(include={"sampler", "evaluations"}), cfg
    times = [round(each, 3) for each in (settings.start, settings.middle, settings.end)]
    key = hashlib.sha256(repr((noise, named, times, _extras(job), target)).encode()).hexdigest()
    sketch = tuple((_sketch(*prompts) + _sketch(job.latent_image)).tolist())
    run = hashlib.sha256()
    for tensor in filter(torch.is_tensor, (job.noise, job.latent_image, *prompts)):
        values = tensor.flatten()[:: 1 + tensor.numel() // SAMPLE_SIZE]
        run.update(values.float().cpu().numpy().tobytes())
    firsts = [fingerprint_1(each, settings, target) for each in (run.hexdigest()[:16], "")]
    return [Fingerprint(exact=key[:12], sketch=sketch), *firsts]


def _extras(job: SamplingJob) -> list[object]:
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
    tensors = (each for each in getattr(patch, "weights", ()) if torch.is_tensor(each))
    return round(strength, 1), (next(tensors, torch.zeros(1)).flatten()[:32].float() > 0).tolist()


def _sketch(*tensors: object) -> np.ndarray:
    total = np.zeros(SKETCH_SIZE)
    for seed, tensor in enumerate(tensors):
        if torch.is_tensor(tensor) and tensor.ndim > 1 and tensor.numel():
            means = tensor.float().nan_to_num(0, 0, 0).asinh().mean(-2).flatten()
            few = means[:: 1 + len(means) // SAMPLE_SIZE].cpu().numpy()
            total += np.random.RandomState(seed).standard_normal((SKETCH_SIZE, len(few))) @ few
    return total
