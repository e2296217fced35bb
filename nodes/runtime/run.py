"""The state of one sampling run, and the wrappers that feed it."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...cache_backends.decision import Decision, Reason
from . import core_caches
from .blocks import BlockPass, Span
from .clock import clock_for
from .events import Audience
from .families import find_family
from .families.base import Family, ModelInputs
from .schedule import Schedule
from .spans import BlockCacheConfig, Spans
from .streams import Streams, conditioning_label
from .timeline import Call, Evaluation, Timeline


class Run:
    def __init__(
        self,
        cache: BlockCacheConfig | None,
        patcher: Any,
        sampler: Any,
        sigmas: torch.Tensor,
        audience: Audience,
    ) -> None:
        model_sampling = patcher.get_model_object("model_sampling")
        self.schedule = Schedule(sampler, sigmas, float(model_sampling.sigma_max))
        self.core_cache = core_caches.name_in(patcher.model_options)
        self.spans = None
        if cache is not None and not self.core_cache:
            self.spans = Spans(cache, self.schedule.sigmas, model_sampling.percent_to_sigma)
        self.file_name = _file_name(patcher)
        self.timeline = Timeline(self.schedule, clock_for(patcher.load_device))
        self._streams = Streams()
        self._evaluation: Evaluation | None = None
        self._last_calls: list[Call] = []
        self._step = 0
        self._audience = audience
        self._steps_sent = 0
        self._lock = threading.Lock()  # core's multi-GPU split calls the model from threads

    def callback(self, inner: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
        self.timeline.called_back()
        if steps := self.timeline.steps_since(self._steps_sent):
            self._steps_sent = steps[-1]["index"] + 1
            unit = "step" if self.schedule.calls_back_each_step else "evaluation"
            progress = {"unit": unit, "planned_steps": self.schedule.steps, "steps": steps}
            self._audience.send("steps", progress)
        return None if inner is None else inner(*args, **kwargs)

    def predict_noise(
        self, executor: Any, x: torch.Tensor, sigma: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        evaluation = self._evaluation = self.timeline.begin_evaluation(sigma)
        continuing = self._streams.next_evaluation()
        if self.spans is not None:
            self.spans.keep_only(continuing)
            self._step = self.schedule.step_of(evaluation.sigma, self.timeline.callbacks)
        try:
            denoised = executor(x, sigma, *args, **kwargs)
        finally:
            self._evaluation = None
        if self.core_cache and not evaluation.calls:
            evaluation.calls += [
                call.spared(Decision(Reason.OTHER_CACHE)) for call in self._last_calls
            ]
        self._last_calls = evaluation.calls
        return denoised

    def apply_model(
        self,
        executor: Any,
        x: torch.Tensor,
        sigma: torch.Tensor,
        c_concat: Any = None,
        c_crossattn: Any = None,
        control: Any = None,
        transformer_options: dict[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        model, options = executor.class_obj, transformer_options or {}
        family = find_family(model)
        with self._lock:
            evaluation = self._evaluation or self.timeline.begin_evaluation(sigma)
            stream = (
                self._streams.identify(model, x, control, options) if self._evaluation else None
            )
            span = self._span(stream, family, model, x, sigma, kwargs)
        blocks = None
        if family is not None:
            blocks = BlockPass(family, span if isinstance(span, Span) else None, self._step)
        hooked = blocks.hooked(options) if blocks else options
        output = executor(x, sigma, c_concat, c_crossattn, control, hooked, *args, **kwargs)
        verdict = self._verdict(span, blocks, family.unhooked_blocks(kwargs) if family else 0)
        evaluation.calls.append(Call(stream, conditioning_label(options), *verdict))
        return output

    def _span(
        self,
        stream: int | None,
        family: Family | None,
        model: Any,
        x: torch.Tensor,
        sigma: torch.Tensor,
        keywords: dict[str, Any],
    ) -> Span | Reason:
        if self.spans is None:
            return Reason.NO_CACHE
        if stream is None:
            return Reason.OUTSIDE_GUIDER
        if family is None:
            return Reason.UNSUPPORTED_MODEL
        whole = self.schedule.is_whole
        inputs = ModelInputs(tuple(x.shape), frozenset(keywords), whole, self.file_name)
        return self.spans.span(stream, family, inputs, model.model_sampling.timestep(sigma))

    def _verdict(
        self, span: Span | Reason, blocks: BlockPass | None, unhooked: int
    ) -> tuple[Decision, int | None, int | None]:
        """What became of a call, and how many blocks ran of how many."""
        undecided = Decision(span if isinstance(span, Reason) else Reason.HOOKS_NOT_CALLED)
        if blocks is None or not (blocks.hooks_called or self.core_cache):
            return undecided, None, None
        total = len(blocks.keys) + unhooked
        if not blocks.hooks_called:
            return Decision(Reason.OTHER_CACHE), 0, total
        return blocks.decision or undecided, blocks.blocks_run + unhooked, total

    def release(self) -> None:
        """Frees the tensors now: a traceback would otherwise keep them alive."""
        if self.spans is not None:
            self.spans.keep_only(frozenset())


def _file_name(patcher: Any) -> str:
    """The model's file, where its loader recorded how to load it again."""
    loader = getattr(patcher, "cached_patcher_init", None)
    path = loader[1][0] if loader and loader[1] else None
    return Path(path).name if isinstance(path, str) else ""
