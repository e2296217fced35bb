"""The interface of a speed-up. docs/architecture.md shows how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from comfy.model_patcher import ModelPatcher

from ..blocks.memory import MemoryPlan
from ..blocks.spans import SpanSource
from ..options import Options
from ..reporting.records import MethodReport
from .job import JobOutline, SamplingJob
from .timeline import EvaluationRecord, Timeline

# From a latent and model_options to the denoised latent.
Guide = Callable[[torch.Tensor, Options], torch.Tensor]


@dataclass(frozen=True)
class Sampled:
    latent: torch.Tensor
    timeline: Timeline


# Samples the same job once more, unseen, with only these methods and none of core's caches.
SampleAgain = Callable[[list["MethodRun"]], Sampled]


@dataclass(frozen=True)
class Evaluation:
    """One guided prediction that the sampler asks for."""

    record: EvaluationRecord
    compute: Guide  # through the methods inside this one, and records the model calls
    dry_run: Guide  # runs only the guider, which fails if it reaches the model


class MethodRun:
    """A method's state and hooks for one sampling run. As it stands, it changes nothing."""

    spans: SpanSource | None = None  # for a method that skips blocks
    samples_again = False  # whether to call `after_sampling`

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        """The denoised latent. One that skips the model tells `evaluation.record.decide` why."""
        return evaluation.compute(x, options)

    def after_sampling(self, latent: torch.Tensor, sample_again: SampleAgain) -> None:
        """While the model is still loaded. Its time is not the run's."""

    def release(self) -> None:
        """Frees its tensors, however the run ended. A traceback would keep them alive."""

    def report(self, timeline: Timeline, latent: torch.Tensor) -> MethodReport | None:
        """What it did, after a run that succeeded. By now it may load another model."""
        return None


class Method(ABC):
    """A speed-up's settings. ComfyUI keeps them across queues, so they never change."""

    # A MODEL has one method in each slot, and a run's report has each one's under that name.
    slot: ClassVar[str]
    turns_off: ClassVar[tuple[str, ...]] = ()  # other slots, whichever node comes first
    keeps_block_tensors: ClassVar[bool] = False  # ComfyUI's own compiler cannot bear that.

    def check(self, patcher: ModelPatcher) -> None:  # noqa: B027
        """Raises a ValueError that names the remedy, if it cannot work on this MODEL."""

    def memory_plan(self, job: JobOutline) -> MemoryPlan | None:
        """Says what it will hold while sampling, so that ComfyUI leaves room for that."""
        return None

    @abstractmethod
    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> MethodRun: ...
