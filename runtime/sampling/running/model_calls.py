"""Places each model call of a run, hands it to its model's block runner, and records it."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from comfy.model_base import BaseModel
from comfy.patcher_extension import WrapperExecutor
from torch.nn import Module

from ...blocks.remote import remote_of
from ...blocks.runner import BlockRunner, LocalBlockRunner, ModelCall
from ...blocks.spans import CallPosition, SpanSource
from ...models.family import ModelInputs
from ...models.twins import twin
from ...options import Options
from ...reporting.records import CallRecord
from ..core_caches import CoreCacheObserver
from ..job import SamplingJob
from ..streams import Streams, conditioning_label
from ..timeline import EvaluationRecord, Timeline


class ModelCalls:
    def __init__(self, job: SamplingJob, timeline: Timeline, spans: SpanSource | None) -> None:
        self._job, self._timeline, self._spans = job, timeline, spans
        self._streams = Streams(job.guider)
        self._runners: dict[int, BlockRunner] = {}  # a guider or a multi-GPU split has more models
        self._calls: list[CallRecord] | None = None  # while the guider runs
        self._step = self.count = self._count_before = 0
        self._lock = threading.Lock()  # core's multi-GPU split calls the model from threads

    @contextmanager
    def recorded(self, evaluation: EvaluationRecord) -> Iterator[list[CallRecord]]:
        """Lists the calls of one run of the guider."""
        if self._spans:
            self._step = self._job.schedule.step_of(evaluation.sigma, self._timeline.callbacks)
        if self._spans or self.count > self._count_before:  # A forecast ends no stream.
            self._streams.next_evaluation()
        self._count_before = self.count
        self._calls = []
        try:
            yield self._calls
        finally:
            self._calls = None

    def apply_model(
        self,
        executor: WrapperExecutor,
        x: torch.Tensor,
        sigma: torch.Tensor,
        c_concat: torch.Tensor | None = None,
        c_crossattn: torch.Tensor | None = None,
        control: Options | None = None,
        transformer_options: Options | None = None,
        *args: object,
        **kwargs: object,
    ) -> torch.Tensor:
        """The APPLY_MODEL wrapper."""

        def forward(network: Module, options: Options) -> torch.Tensor:
            rest = _on_network(network, executor)
            return rest(x, sigma, c_concat, c_crossattn, control, options, *args, **kwargs)

        model, options = cast(BaseModel, executor.class_obj), transformer_options or {}
        with self._lock:
            self.count += 1
            runner, calls, stream = self._runner(model), self._calls, None
            if calls is None:  # the sampler went round the guider
                calls = self._timeline.begin_evaluation(sigma).calls
            else:
                stream = self._streams.identify(model, x, control, options, kwargs)
            position = self._position(stream, model, x, sigma, kwargs)
        label = conditioning_label(options)
        output, outcome = runner.run(ModelCall(forward, options, kwargs, position))
        calls.append(CallRecord(**vars(outcome), stream=stream, conditioning=label))
        return output

    def release(self) -> None:
        self._runners.clear()
        if self._spans:
            self._spans.keep_only(frozenset())

    def _runner(self, model: BaseModel) -> BlockRunner:
        if id(model) not in self._runners:
            if remote := remote_of(model):
                runner = remote.block_runner(self._spans)
            else:
                options = self._job.guider.model_patcher.model_options
                runner = LocalBlockRunner(model, self._spans, options)
            is_observed = self._job.core_cache is not None
            self._runners[id(model)] = CoreCacheObserver(runner, model) if is_observed else runner
        return self._runners[id(model)]

    def _position(
        self,
        stream: int | None,
        model: BaseModel,
        x: torch.Tensor,
        sigma: torch.Tensor,
        keywords: Options,
    ) -> CallPosition | None:
        if self._spans is None or stream is None:
            return None
        job = self._job
        inputs = ModelInputs(
            tuple(x.shape), frozenset(keywords), job.schedule.is_whole, job.file_name
        )
        timestep = model.model_sampling.timestep(sigma)
        return CallPosition(stream, self._streams.live(), self._step, inputs, timestep)


def _on_network(network: Module, executor: WrapperExecutor) -> WrapperExecutor:
    """Returns the rest of an APPLY_MODEL chain, on a twin of its model that holds `network`."""
    model = cast(BaseModel, executor.class_obj)
    if network is model.diffusion_model:
        return executor
    redirected = copy.copy(executor)
    redirected.class_obj = twin(model, {"diffusion_model": network})
    redirected.original = getattr(redirected.class_obj, executor.original.__name__)
    return redirected
