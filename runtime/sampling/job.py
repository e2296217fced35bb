"""What one sampling run has been asked to do."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.samplers import KSAMPLER, CFGGuider

from ..blocks.memory import LatentShapes, MemoryPlan
from ..blocks.remote import remote_of
from ..reporting.queue_clock import file_name
from . import core_caches
from .other_state import why_it_cannot_repeat
from .rehearsal import CannotForecast, Rehearsal, rehearse
from .schedule import Schedule


@dataclass(frozen=True)
class JobOutline:
    """What is known of a run before ComfyUI loads the model, which is when memory is reserved."""

    guider: CFGGuider
    sampler: KSAMPLER
    sigmas: torch.Tensor
    shapes: LatentShapes

    @cached_property
    def answers(self) -> int:
        """Counts the latents that the sampler will read: two for each evaluation under cfg_pp."""
        try:
            found = rehearse(self.sampler, self.guider, self.sigmas, torch.Size(self.shapes[0]))
        except CannotForecast:
            return 0
        return len(found.schedule) * (2 if any(found.hooks) else 1)

    def holding(self, latents: float) -> MemoryPlan:
        """Returns the plan of a method that holds this many latents, which are always fp32."""
        size = math.ceil(latents) * sum(map(math.prod, self.shapes)) * torch.float32.itemsize
        return MemoryPlan("default", size, size)


@dataclass
class Shared:
    """What Speed Up and Measure Fidelity tell each other of one job."""

    asked_db: float | None = None
    plain_latent: torch.Tensor | None = None  # It is on the CPU.


@dataclass(frozen=True)
class SamplingJob:
    guider: CFGGuider
    sampler: KSAMPLER  # It may be another pack's class with the same `sample`.
    sigmas: torch.Tensor
    noise: torch.Tensor
    latent_image: torch.Tensor | None
    mask: torch.Tensor | None  # It has the share of each latent value that the sampler may change.
    seed: int | None
    packed_shapes: LatentShapes  # They are the video's and the audio's, or only the latent's own.
    nodes: dict[str, str | None]  # It maps each slot to the id of the node that filled it.
    lossy: list[str]  # These slots hold a lossy method that runs.
    turned_off: list[str]  # These hold one that another method has turned off.
    passive_nodes: frozenset[str | None]  # Nodes of these classes leave a plain run as it is.
    loading_ms: float  # ComfyUI took this long to load the model and prepare the conditioning.
    shared: Shared = field(default_factory=Shared)
    started: float = field(default_factory=time.perf_counter)

    @property
    def model_sampling(self) -> Any:
        """The model's noise schedule. ComfyUI composes its class as it runs."""
        return self.guider.model_patcher.get_model_object("model_sampling")

    @cached_property
    def schedule(self) -> Schedule:
        schedule = Schedule(self.sampler, self.sigmas, float(self.model_sampling.sigma_max))
        if schedule.is_padded:
            with suppress(CannotForecast):  # The first evaluation will still show the start.
                first, last = self.rehearsal.schedule.sigmas[[0, -1]]
                schedule.keep(first, last if last <= first else 0)
        return schedule

    @cached_property
    def rehearsal(self) -> Rehearsal:
        """Raises `CannotForecast` for a sampler that cannot be tried without its model."""
        return rehearse(self.sampler, self.guider, self.sigmas, self.noise.shape)

    @cached_property
    def core_cache(self) -> str | None:
        """The name of ComfyUI's own cache, if one is on the model."""
        return core_caches.name_in(self.guider.model_patcher.model_options)

    @cached_property
    def why_it_cannot_repeat(self) -> str:
        return why_it_cannot_repeat(self.guider.model_patcher)

    @cached_property
    def file_name(self) -> str:
        patcher = self.guider.model_patcher
        remote = remote_of(patcher.model)
        return Path(remote.path).name if remote else file_name(patcher)

    @property
    def patchers(self) -> list[ModelPatcher]:
        """The guider's models, of which core's DualModelGuider has two."""
        return [each for each in vars(self.guider).values() if isinstance(each, ModelPatcher)]

    @property
    def cfg(self) -> float | None:
        return getattr(self.guider, "cfg1", getattr(self.guider, "cfg", None))
