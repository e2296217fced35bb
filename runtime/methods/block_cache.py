"""What TeaCache and Cache-DiT share: they skip a span of blocks, and keep its residual."""

from abc import abstractmethod
from typing import ClassVar, Protocol, TypeVar

import torch
from comfy.model_patcher import ModelPatcher

from ..blocks.memory import MemoryPlan, plan_memory
from ..blocks.spans import SpanSource
from ..models.family import Family
from ..models.registry import require_family
from ..options import Options
from ..reporting.records import CallRecord, Note
from ..sampling.job import JobOutline, SamplingJob
from ..sampling.method import Evaluation, Nesting
from .cache import CacheConfig, CacheMethod, CacheRun
from .diagnosis import InputNames, why_nothing_was_skipped


class BlockCacheConfig(CacheConfig, Protocol):
    @property
    def cache_device(self) -> str: ...

    @property
    def is_off(self) -> bool: ...


Config = TypeVar("Config", bound=BlockCacheConfig, covariant=True)


class BlockCacheSpans(SpanSource):
    @abstractmethod
    def set_schedule(self, job: SamplingJob) -> None:
        """Runs at the first evaluation, which shows what part of its sigmas the sampler uses."""


class BlockCacheMethod(CacheMethod[Config]):
    nesting, keeps_block_tensors = Nesting.MODEL_CALL, True
    input_names: ClassVar[InputNames]

    @abstractmethod
    def spans(self, cache_device: str) -> BlockCacheSpans: ...

    @abstractmethod
    def tensors_held(self, family: Family) -> int:
        """Counts the tensors of the hidden state's size that it holds for each stream."""

    def check(self, patcher: ModelPatcher) -> None:
        self.spans(self.config.cache_device).check(require_family(patcher.model, self.config.name))

    def memory_plan(self, job: JobOutline) -> MemoryPlan | None:
        if self.config.is_off:
            return None
        family = require_family(job.guider.model_patcher.model, self.config.name)
        held = self.tensors_held(family)
        return plan_memory(held, self.config.cache_device, family, job.guider, job.shapes)

    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> "BlockCacheRun":
        return BlockCacheRun(self, job, memory)


class BlockCacheRun(CacheRun):
    spans: BlockCacheSpans | None

    def __init__(
        self,
        method: BlockCacheMethod[BlockCacheConfig],
        job: SamplingJob,
        memory: MemoryPlan | None,
    ) -> None:
        super().__init__(method, job, memory)
        self._input_names, self._asked_device = method.input_names, method.config.cache_device
        device = memory.cache_device if memory else self._asked_device
        self.spans = None if job.core_cache else method.spans(device)
        self._has_begun = False

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        if self.spans and not self._has_begun:
            self.spans.set_schedule(self.job)
        self._has_begun = True
        return evaluation.compute(x, options)

    def why_nothing_was_skipped(self, calls: list[CallRecord]) -> str:
        return why_nothing_was_skipped(calls, self.job.schedule.steps, self._input_names)

    def setup_notes(self) -> list[Note]:
        notes = list(self.spans.findings.notes) if self.spans else []
        if self.memory and self.memory.cache_device == "cpu" and self._asked_device != "cpu":
            gigabytes = self.memory.cache_bytes / 1e9
            notes.append(Note(f"Its {gigabytes:.1f} GB stayed on the CPU, to spare VRAM."))
        return notes
