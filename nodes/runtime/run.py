"""The state of one sampling run, and the wrappers that feed it."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...cache_backends.decision import Decision, Reason
from .blocks import BlockPass, Span
from .clock import clock_for
from .families import find_family
from .families.base import ModelInputs
from .schedule import Schedule
from .spans import BlockCacheConfig, Spans
from .streams import Streams, conditioning_label
from .timeline import Call, Evaluation, Timeline


class Run:
    def __init__(
        self, cache: BlockCacheConfig | None, patcher: Any, sampler: Any, sigmas: torch.Tensor
    ) -> None:
        sigma_max = float(patcher.get_model_object("model_sampling").sigma_max)
        self.schedule = Schedule(sampler, sigmas, sigma_max)
        self.spans = None if cache is None else Spans(cache, self.schedule.steps)
        self.file_name = _file_name(patcher)
        self.timeline = Timeline(self.schedule, clock_for(patcher.load_device))
        self._streams = Streams()
        self._evaluation: Evaluation | None = None
        self._step = 0
        self._lock = threading.Lock()  # core's multi-GPU split calls the model from threads

    def callback(self, inner: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
        self.timeline.called_back()
        return None if inner is None else inner(*args, **kwargs)

    def predict_noise(
        self, executor: Any, x: torch.Tensor, sigma: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        self._evaluation = self.timeline.begin_evaluation(sigma)
        continuing = self._streams.next_evaluation()
        if self.spans is not None:
            self.spans.keep_only(continuing)
            self._step = self.schedule.step_of(self._evaluation.sigma, self.timeline.callbacks)
        try:
            return executor(x, sigma, *args, **kwargs)
        finally:
            self._evaluation = None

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
        stream, span = None, Reason.NO_CACHE
        with self._lock:
            evaluation = self._evaluation or self.timeline.begin_evaluation(sigma)
            if self._evaluation is not None:
                stream = self._streams.identify(model, x, control, options)
            if self.spans is not None:
                span = self._span(self.spans, stream, family, model, x, sigma, kwargs)
        blocks = None
        if family is not None:
            blocks = BlockPass(family, span if isinstance(span, Span) else None, self._step)
        hooked = blocks.hooked(options) if blocks else options
        output = executor(x, sigma, c_concat, c_crossattn, control, hooked, *args, **kwargs)
        evaluation.calls.append(self._record(stream, conditioning_label(options), span, blocks))
        return output

    def _span(
        self,
        spans: Spans,
        stream: int | None,
        family: Any,
        model: Any,
        x: torch.Tensor,
        sigma: torch.Tensor,
        keywords: dict[str, Any],
    ) -> Any:
        if stream is None:
            return Reason.OUTSIDE_GUIDER
        if family is None:
            return Reason.UNSUPPORTED_MODEL
        whole = self.schedule.is_whole
        inputs = ModelInputs(tuple(x.shape), frozenset(keywords), whole, self.file_name)
        return spans.span(stream, family, inputs, model.model_sampling.timestep(sigma))

    def _record(
        self, stream: int | None, label: str, span: Span | Reason, blocks: BlockPass | None
    ) -> Call:
        undecided = Decision(span if isinstance(span, Reason) else Reason.HOOKS_NOT_CALLED)
        if blocks is None or not blocks.hooks_called:
            return Call(stream, label, undecided)
        return Call(
            stream, label, blocks.decision or undecided, blocks.blocks_run, len(blocks.keys)
        )

    def release(self) -> None:
        """Frees the tensors now: a traceback would otherwise keep them alive."""
        if self.spans is not None:
            self.spans.keep_only(frozenset())


def _file_name(patcher: Any) -> str:
    """The model's file, where its loader recorded how to load it again."""
    loader = getattr(patcher, "cached_patcher_init", None)
    path = loader[1][0] if loader and loader[1] else None
    return Path(path).name if isinstance(path, str) else ""
