"""One fingerprint of all that reaches the model and the sampler. It serves to repeat a picture."""

import dis
import hashlib
import math
from collections.abc import Iterator
from functools import cache, partial
from types import FunctionType

import numpy as np
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE

from ....cache_backends.deciding.records import SKETCH_SIZE, Fingerprint
from ...sampling.job import SamplingJob
from ...sampling.plan import KEY

COLUMNS, SIGNS = 1024, 32
# ControlNets and hooks get these settings after they are made.
SET_LATER = (
    *("cond_hint_original", "strength", "timestep_percent_range", "previous_controlnet"),
    *("extra_args", "extra_concat_orig", "hooks", "_strength_model"),
)


def fingerprint_of(job: SamplingJob, target: float = 0.0) -> Fingerprint:
    """`target` is the dB that the run must keep."""
    guider, schedule = job.guider, job.rehearsal.schedule
    given = [
        [job.latent_image, None if job.mask is None else job.mask.cpu(), guider.original_conds],
        [job.schedule.sampler, job.sampler, job.seed, tuple(job.noise.shape), target],
        [f"{sigma:.3g}" for sigma in (*schedule.sigmas, job.schedule.sigmas[-1])],
        [type(guider).__name__, [v for v in vars(guider).values() if isinstance(v, int | float)]],
        [(each.model_options, each.wrappers, each.object_patches) for each in job.patchers],
    ]
    words, sketch = list[str](), np.zeros(SKETCH_SIZE)
    for leaf in _leaves(given):
        if isinstance(leaf, torch.Tensor):
            sketch += _sketch(leaf, len(words))
        words.append(str(tuple(leaf.shape)) if isinstance(leaf, torch.Tensor) else leaf)
    # The signs of noise and of a LoRA are the same on every CPU and in every precision.
    for leaf in _leaves([job.noise, [each.patches for each in job.patchers]]):
        words.append(_signs(leaf) if isinstance(leaf, torch.Tensor) else leaf)
    exact = hashlib.sha256(repr(words).encode()).hexdigest()[:16]
    return Fingerprint(exact=exact, sketch=tuple(float(f"{each:.4g}") for each in sketch))


def _leaves(value: object, outer: tuple[object, ...] = ()) -> Iterator[str | torch.Tensor]:
    """Yields the settings in a value, and leaves out what its owner changes as it runs."""
    if isinstance(value, int | float):
        yield f"{value + 0.0:.6g}" if isinstance(value, float) or abs(value) < 1e6 else str(value)
    elif isinstance(value, str) or type(value) is torch.Tensor:
        yield value
    elif not any(value is each for each in outer):
        for each in _parts(value):
            yield from _leaves(each, (*outer, value))


def _parts(value: object) -> list[object]:
    if isinstance(value, dict):
        own = ((name, each) for name, each in value.items() if name != KEY)
        # ComfyUI leaves empty containers behind where a wrapper has been.
        return [pair for pair in sorted(own, key=lambda pair: str(pair[0])) if _has_any(pair[1])]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, partial):
        return [value.func, *_constants([*value.args, *value.keywords.values()])]
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        written = {each.argval for each in dis.get_instructions(value) if "STORE" in each.opname}
        held = (cell for name, cell in cells if name not in written and "empty" not in repr(cell))
        return [value.__qualname__, *_constants([cell.cell_contents for cell in held])]
    if isinstance(value, torch.nn.Module | ModelPatcher | VAE | torch.Tensor):
        return []
    code = getattr(type(value).__init__, "__code__", None)
    names = (*(code.co_varnames if code else ()), *SET_LATER)
    return [
        type(value).__name__,
        {k: v for k, v in getattr(value, "__dict__", {}).items() if k in names},
    ]


def _has_any(value: object) -> bool:
    return not isinstance(value, dict) or any(k != KEY and _has_any(v) for k, v in value.items())


def _constants(values: list[object]) -> list[object]:
    """A function keeps its state in lists, dicts and objects."""
    return [each for each in values if isinstance(each, int | float | str | tuple | torch.Tensor)]


def _signs(tensor: torch.Tensor) -> str:
    first = tensor.flatten()[:SIGNS]
    return "" if tensor.is_meta else "".join("+" if each > 0 else "-" for each in first.tolist())


def _sketch(tensor: torch.Tensor, place: int) -> np.ndarray:
    """Projects every value, so that each tensor counts about as much whatever its size."""
    # A text encoder has a few huge values, which would hide the others.
    values = tensor.detach().cpu().float().nan_to_num(0, 0, 0).asinh().flatten().numpy()
    rows = np.pad(values, (0, -len(values) % COLUMNS)).reshape(-1, COLUMNS)
    folded = np.random.RandomState(place).choice(np.array([-1, 1], np.float32), len(rows)) @ rows
    length = math.sqrt(math.sqrt(len(values)) * np.linalg.norm(folded)) + 1e-30
    return np.roll(_directions() @ folded, place) / length


@cache
def _directions() -> np.ndarray:
    return np.random.RandomState(0).standard_normal((SKETCH_SIZE, COLUMNS))
