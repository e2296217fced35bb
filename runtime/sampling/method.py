"""The interface of a speed-up. docs/contributing.md shows how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any, ClassVar

import torch
from comfy.model_patcher import ModelPatcher

from ..blocks.memory import MemoryPlan
from ..blocks.spans import SpanSource
from ..options import Options
from ..reporting.graph import NodeOrigin
from ..reporting.records import MethodReport
from .job import JobOutline, SamplingJob
from .timeline import EvaluationRecord, Timeline

# It takes a latent and model_options, and returns the denoised latent.
Guide = Callable[[torch.Tensor, Options], torch.Tensor]


@dataclass(frozen=True)
class Sampled:
    latent: torch.Tensor
    timeline: Timeline
    denoised: torch.Tensor | None = None  # The sampler's last callback got this.


# It samples the same job once more, unseen, with only these methods and none of core's caches.
SampleAgain = Callable[[list["MethodRun"]], Sampled]


@dataclass(frozen=True)
class Evaluation:
    """One guided prediction that the sampler asks for."""

    record: EvaluationRecord
    compute: Guide  # It goes through the methods inside this one, and records the model calls.
    # This runs a function that calls the model below the guider, and records those calls.
    recorded: Callable[[Callable[[], Any]], Any]
    calls: Callable[[], int]  # It counts the model calls of the run so far.

    def at_sigma(self, sigma: float, x: torch.Tensor, options: Options) -> torch.Tensor:
        """Computes at this sigma, which may be another than the sampler's."""
        self.record.own_sigma = sigma
        return self.compute(x, options)


class StartOver(Exception):
    """A method raises this to end the run, so that the plain run is made and delivered."""


class MethodRun:
    """A method's state and hooks for one sampling run. As it stands, it changes nothing."""

    spans: SpanSource | None = None  # A method that skips blocks sets this.
    samples_again = False  # `after_sampling` is called only if this is set.
    evaluations_ahead = 0  # It expects to compute this many there, which the progress bar counts.

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        """Returns the denoised latent. To skip the model, tell `evaluation.record.decide` why."""
        return evaluation.compute(x, options)

    def preview(self, denoised: torch.Tensor) -> torch.Tensor:
        """Returns what the sampler's callback should show, and hand on as `denoised_output`."""
        return denoised

    def after_sampling(self, first: Sampled, sample_again: SampleAgain) -> Sampled | None:
        """Runs while the model is still loaded. It may return a better run, to be delivered."""
        return None

    def release(self) -> None:
        """Frees its tensors, however the run ended. A traceback would keep them alive."""

    def report(self, timeline: Timeline, latent: torch.Tensor) -> MethodReport | None:
        """Says what it did, after a run that succeeded. By now it may load another model."""
        return None


class Role(str, Enum):
    """What a method does to a run. Its node shows this to the harness, through `model_input`."""

    LOSSY = "lossy"  # It changes the result, so a plain run is one without it.
    REPEATS = "repeats"  # It leaves the result alone, but takes time to sample again.
    WATCHES = "watches"  # It changes neither the result nor the time.


class Nesting(IntEnum):
    """Where a method stands around an evaluation, from the outside in, whatever the wires say."""

    SCHEDULE = 0  # It must see every evaluation that the sampler asks for.
    EVALUATION = 1
    MODEL_CALL = 2  # It acts only when the model runs.


class Method(ABC):
    """A speed-up's settings. ComfyUI keeps them across queues, so they never change."""

    # A MODEL has one method in each slot, and a run's report has each one's under that name.
    slot: ClassVar[str]
    role: ClassVar[Role | None] = None  # A loader's method has none, since it cannot be bypassed.
    nesting: ClassVar[Nesting] = Nesting.EVALUATION
    needs_plain_run: ClassVar[bool] = False  # It turns every lossy method off.
    keeps_block_tensors: ClassVar[bool] = False  # ComfyUI's own compiler cannot bear that.

    def check(self, patcher: ModelPatcher) -> None:  # noqa: B027
        """Raises a ValueError that names the remedy, if it cannot work on this MODEL."""

    def memory_plan(self, job: JobOutline) -> MemoryPlan | None:
        """Says what it will hold while sampling, so that ComfyUI leaves room for that."""
        return None

    @abstractmethod
    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> MethodRun: ...


@dataclass(frozen=True)
class Plan:
    """The methods that nodes have put on a MODEL, and the node that added each, by slot."""

    methods: dict[str, Method] = field(default_factory=dict)
    origins: dict[str, NodeOrigin] = field(default_factory=dict)
    passive_nodes: frozenset[str | None] = frozenset()  # These classes leave a plain run as it is.
    displaced: tuple[NodeOrigin, ...] = ()  # Later nodes took the slots of these.

    def with_method(self, method: Method, origin: NodeOrigin) -> "Plan":
        passive = self.passive_nodes | ({origin.class_type} if method.role else set())
        slot, earlier = method.slot, self.origins.get(method.slot)
        displaced = (*self.displaced, *filter(None, [earlier]))
        return Plan(
            self.methods | {slot: method}, self.origins | {slot: origin}, passive, displaced
        )

    @property
    def lossy(self) -> list[str]:
        return [slot for slot, method in self.methods.items() if method.role is Role.LOSSY]

    @property
    def active(self) -> dict[str, Method]:
        """The methods that run, with the outermost first."""
        off = self.lossy if any(each.needs_plain_run for each in self.methods.values()) else []
        ordered = sorted(self.methods.values(), key=lambda method: (method.nesting, method.slot))
        return {method.slot: method for method in ordered if method.slot not in off}
