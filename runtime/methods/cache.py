"""What the lossy caches share: a MODEL has only one, and their log lines follow one pattern."""

from abc import ABC, abstractmethod
from dataclasses import Field, asdict, dataclass, field, replace
from typing import ClassVar, Generic, Protocol, TypeVar

import torch
from comfy.model_patcher import ModelPatcher

from ..blocks.memory import MemoryPlan
from ..reporting.records import CallRecord, MethodReport, Note, method_report
from ..sampling import core_caches
from ..sampling.job import SamplingJob
from ..sampling.method import Method, MethodRun, Role
from ..sampling.plan import plan_of, with_method
from ..sampling.timeline import Timeline


class CacheConfig(Protocol):
    """A dataclass of the node's settings."""

    __dataclass_fields__: ClassVar[dict[str, Field[object]]]
    name: ClassVar[str]


Config = TypeVar("Config", bound=CacheConfig, covariant=True)


@dataclass(frozen=True)
class CacheMethod(Method, Generic[Config]):
    slot, role = "cache", Role.LOSSY

    config: Config
    replaced: str | None = field(default=None, kw_only=True)  # It names the cache that was there.


def with_cache(patcher: ModelPatcher, method: CacheMethod[CacheConfig]) -> ModelPatcher:
    earlier = plan_of(patcher).methods.get(CacheMethod.slot)
    replaced = earlier.config.name if isinstance(earlier, CacheMethod) else None
    replaced = core_caches.name_in(patcher.model_options) or replaced
    clone = with_method(patcher, replace(method, replaced=replaced))
    core_caches.remove_from(clone)
    return clone


class CacheReport(MethodReport):
    name: str
    settings: dict[str, object]
    polynomial: str | None
    signal: str | None
    memory: dict[str, object] | None


class CacheRun(MethodRun, ABC):
    """A subclass must do nothing while `job.core_cache` is set, since the later node wins."""

    def __init__(
        self, method: CacheMethod[CacheConfig], job: SamplingJob, memory: MemoryPlan | None
    ) -> None:
        self._method, self.job, self.memory = method, job, memory
        self.held_back = ""  # It says why less is skipped than was asked, and what to change.

    @abstractmethod
    def why_nothing_was_skipped(self, calls: list[CallRecord]) -> str:
        """Returns the cause, and what the user can change."""

    def setup_notes(self) -> list[Note]:
        """Says how it fitted itself to this model and job."""
        return []

    def result_notes(self, timeline: Timeline) -> list[Note]:
        """Says what may have cost fidelity or speed."""
        skipped = any(call.decision.reuse for call in timeline.calls())
        if not (skipped and self.sampler_adds_noise()):
            return []
        text = (
            f"{self.job.schedule.sampler} adds fresh noise at every step, which a reused step "
            "cannot see. Expect lower fidelity, or use a sampler such as euler."
        )
        return [Note(text, is_warning=True)]

    def sampler_adds_noise(self) -> bool:
        return self.job.schedule.injects_noise

    def title(self) -> str:
        return self._method.config.name

    def report(self, timeline: Timeline, latent: torch.Tensor) -> CacheReport:
        config, calls = self._method.config, timeline.calls()
        notes = [*self._outcome(calls, latent), *self.setup_notes()]
        if replaced := self._method.replaced:
            notes.append(
                Note(f"It replaced the {replaced} that an earlier node put on this model.")
            )
        words = method_report(f"{self.title()}:", *notes, *self.result_notes(timeline))
        is_idle = not any(call.decision.reuse for call in calls)
        return {
            "name": config.name,
            "settings": asdict(config),
            "polynomial": None,
            "signal": None,
            "memory": asdict(self.memory) if self.memory else None,
            "message": words["message"],
            "warning": words["warning"] or is_idle,
            "warnings": list(dict.fromkeys([notes[0].text] * is_idle + words["warnings"])),
        }

    def _outcome(self, calls: list[CallRecord], latent: torch.Tensor) -> list[Note]:
        reused = sum(call.decision.reuse for call in calls)
        if self.job.core_cache:
            text = f"it is off, because a later node put {self.job.core_cache} on this model."
            return [Note(text, is_warning=True)]
        if not latent.isfinite().all():
            return [not_finite(reused, len(calls))]
        if not reused:
            cause = self.held_back or (
                self.why_nothing_was_skipped(calls)
                if calls
                else "the sampler never called the model"
            )
            return [Note(f"nothing was skipped, because {cause}.")]
        ran = sum(call.blocks_run or 0 for call in calls)
        total = sum(call.blocks_total or 0 for call in calls)
        blocks = f" and ran {ran} of {total} blocks" if total else ""
        notes = [Note(f"reused {reused} of {len(calls)} model calls{blocks}.")]
        if self.held_back:
            notes.append(Note(f"it held back, because {self.held_back}.", is_warning=True))
        return notes


def not_finite(reused: int, calls: int) -> Note:
    suspect = (
        f"It reused {reused} of {calls} model calls: bypass this node to rule it out"
        if reused
        else "Nothing was skipped, so the cache is not the cause"
    )
    text = (
        f"the latent holds NaN or infinity, so the picture will be black or broken. {suspect}. "
        "The usual ones are fp16 overflow, a damaged model or LoRA, and a NaN input."
    )
    return Note(text, is_warning=True)
