"""The state of one sampling run, and the wrappers that feed it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...cache_backends.auto.config import AutoCacheConfig
from ...cache_backends.decision import Decision, Reason
from . import core_caches
from .access import Access
from .auto_cache.budget import Budget
from .auto_cache.requests import DRY_RUN, Guide
from .blocks import BlockPass, Verdict
from .clock import clock_for
from .events import Audience
from .families.base import ModelInputs
from .parallel.remote import TICKET, Ticket, remote_of
from .rehearsal import CannotForecast, rehearse
from .schedule import Schedule
from .spans import BlockCacheConfig, Place, Spans, span_at
from .streams import Streams, conditioning_label
from .timeline import Call, Evaluation, Timeline

CacheConfig = BlockCacheConfig | AutoCacheConfig


class Run:
    def __init__(
        self,
        cache: CacheConfig | None,
        guider: Any,
        sampler: Any,
        sigmas: torch.Tensor,
        audience: Audience,
        latent_shape: torch.Size,
        mask: torch.Tensor | None,
    ) -> None:
        patcher = guider.model_patcher
        model_sampling = patcher.get_model_object("model_sampling")
        self.schedule = Schedule(sampler, sigmas, float(model_sampling.sigma_max))
        if self.schedule.is_padded:
            with suppress(CannotForecast):  # then the first evaluation still shows the start
                asked = rehearse(sampler, guider, sigmas, latent_shape).schedule.sigmas
                self.schedule.keep(asked[0], asked[-1] if asked[-1] <= asked[0] else 0)
        self.core_cache = core_caches.name_in(patcher.model_options)
        self.spans, self.budget = None, None
        cache = None if self.core_cache else cache
        if isinstance(cache, AutoCacheConfig):
            self.budget = Budget(cache, sampler, guider, sigmas, latent_shape, mask)
        elif cache is not None:
            self.spans = Spans(cache)
        self._percent_to_sigma = model_sampling.percent_to_sigma
        self.file_name = _file_name(patcher)
        self.timeline = Timeline(self.schedule, clock_for(patcher.load_device))
        self.tickets: list[Ticket] = []  # of the calls that went to workers
        self._model_options = patcher.model_options
        self._accesses: dict[int, Access] = {}  # a guider or a multi-GPU split may run more models
        self._streams = Streams(guider)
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
        self,
        executor: Any,
        x: torch.Tensor,
        sigma: torch.Tensor,
        model_options: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        evaluation = self.timeline.begin_evaluation(sigma)
        if len(self.timeline.evaluations) == 1:
            if not self.schedule.is_core:  # core's run all their sigmas
                self.schedule.keep(float(evaluation.sigma))
            if self.spans is not None:
                self.spans.set_sigmas(self.schedule.sigmas, self._percent_to_sigma)
        if self.spans is not None:
            self._step = self.schedule.step_of(evaluation.sigma, self.timeline.callbacks)

        def guide(latent: torch.Tensor, options: dict[str, Any]) -> Any:
            return executor(latent, sigma, options, *args, **kwargs)

        run = partial(self._record, evaluation, guide)
        if self.budget is None:
            denoised, decision = run(x, model_options), Decision(Reason.OTHER_CACHE)
        else:
            denoised, decision = self.budget.predict(x, evaluation.sigma, model_options, run, guide)
            evaluation.decide(decision)
        if not evaluation.calls and (self.core_cache or self.budget):
            evaluation.calls = [call.spared(decision) for call in self._last_calls]
        return denoised

    def _record(
        self, evaluation: Evaluation, guide: Guide, x: torch.Tensor, options: dict[str, Any]
    ) -> torch.Tensor:
        """Runs the guider, and files its model calls under `evaluation`."""
        earlier = [call for call in evaluation.calls if not call.decision.reuse]
        self._evaluation, evaluation.calls = evaluation, []
        self._streams.next_evaluation()
        try:
            denoised = guide(x, options)
        finally:
            self._evaluation = None
        evaluation.calls.sort(key=lambda call: call.conditioning)  # threads end in any order
        self._last_calls = evaluation.calls or self._last_calls
        evaluation.calls = earlier + evaluation.calls
        if evaluation is not self.timeline.evaluations[-1]:
            evaluation.decide(Decision(Reason.COMPUTED_LATE))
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
        def call(executor: Any, options: dict[str, Any]) -> Any:
            return executor(x, sigma, c_concat, c_crossattn, control, options, *args, **kwargs)

        model, options = executor.class_obj, transformer_options or {}
        if DRY_RUN in options:
            raise RuntimeError("This guider calls the model itself, so it has no dry run.")
        label, is_remote = conditioning_label(options), remote_of(model) is not None
        with self._lock:
            if id(model) not in self._accesses:
                self._accesses[id(model)] = Access(model, self.spans, self._model_options)
            access = self._accesses[id(model)]
            evaluation = self._evaluation or self.timeline.begin_evaluation(sigma)
            stream = (
                self._streams.identify(model, x, control, options, kwargs)
                if self._evaluation
                else None
            )
            family, place = access.family, self._place(stream, model, x, sigma, kwargs)
            span = Reason.NO_CACHE if is_remote else span_at(family, self.spans, place)
        communication_ms, passed = None, list[str]()
        if self.core_cache and family is None:
            options = core_caches.watched(options, passed)
        if is_remote and family is not None:
            ticket = Ticket(self.spans, place, BlockPass(family, span, 0).verdict(kwargs))
            output = call(executor, {**options, TICKET: ticket})
            verdict, communication_ms = ticket.verdict, ticket.communication_ms
            self.tickets.append(ticket)
        else:
            output, verdict = access.call(call, executor, options, kwargs, span, self._step)
        if passed == [core_caches.BEFORE]:
            verdict = Verdict(Decision(Reason.OTHER_CACHE), None, None)
        elif self.core_cache and verdict.blocks_total and verdict.blocks_run is None:
            verdict = Verdict(Decision(Reason.OTHER_CACHE), 0, verdict.blocks_total)
        evaluation.calls.append(Call(stream, label, *verdict, communication_ms))
        return output

    def _place(
        self,
        stream: int | None,
        model: Any,
        x: torch.Tensor,
        sigma: torch.Tensor,
        keywords: dict[str, Any],
    ) -> Place | None:
        if self.spans is None or stream is None:
            return None
        inputs = ModelInputs(
            tuple(x.shape), frozenset(keywords), self.schedule.is_whole, self.file_name
        )
        timestep = model.model_sampling.timestep(sigma)
        return Place(stream, self._streams.live(), self._step, inputs, timestep)

    def release(self) -> None:
        """Frees the tensors now: a traceback would otherwise keep them alive."""
        self._accesses.clear()
        if self.spans is not None:
            self.spans.keep_only(frozenset())
        if self.budget is not None:
            self.budget.release()


def _file_name(patcher: Any) -> str:
    """The model's file, where its loader recorded how to load it again."""
    if remote := remote_of(patcher.model):
        return Path(remote.path).name
    loader = getattr(patcher, "cached_patcher_init", None)
    path = loader[1][0] if loader and loader[1] else None
    return Path(path).name if isinstance(path, str) else ""
