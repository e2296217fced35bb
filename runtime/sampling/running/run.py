"""One sampling run: passes each evaluation through the methods, and records what happens."""

from collections.abc import Callable
from functools import partial

import torch
from comfy.model_patcher import create_model_options_clone
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ....cache_backends.decision import Decision, Reason
from ...devices import Clock
from ...options import Options, with_wrapper
from ...reporting.events import PageEvents
from ...reporting.records import CallRecord
from ..job import SamplingJob
from ..method import Evaluation, Guide, MethodRun
from ..timeline import EvaluationRecord, Timeline
from .model_calls import DRY_RUN, ModelCalls

KEY = "slipstream"


class Run:
    def __init__(
        self, job: SamplingJob, methods: list[MethodRun], events: PageEvents | None
    ) -> None:
        self._job, self._methods, self._events = job, methods, events
        self.timeline = Timeline(job.schedule, Clock(job.guider.model_patcher.load_device))
        spans = [method.spans for method in methods if method.spans]
        if len(spans) > 1:
            names = " and ".join(source.name for source in spans)
            raise ValueError(f"{names} would both skip this model's blocks. Remove one of them.")
        self._model_calls = ModelCalls(job, self.timeline, spans[0] if spans else None)
        self._last_calls: list[CallRecord] = []
        self._steps_sent = 0

    def added_to(self, model_options: Options) -> Options:
        """Returns a copy of the options that leads here, so that the model holds no state."""
        copied = create_model_options_clone(model_options)
        options = copied.get("transformer_options", {})
        # The first is outermost to see every evaluation, the second innermost to see every hook.
        options = with_wrapper(options, WrappersMP.PREDICT_NOISE, KEY, self._evaluate, True)
        options = with_wrapper(options, WrappersMP.APPLY_MODEL, KEY, self._model_calls.apply_model)
        return {**copied, "transformer_options": options}

    def callback(
        self, inner: Callable[..., object] | None, *args: object, **kwargs: object
    ) -> object:
        self.timeline.called_back()
        if self._events and (steps := self.timeline.steps_since(self._steps_sent)):
            self._steps_sent = steps[-1]["index"] + 1
            schedule = self._job.schedule
            unit = "step" if schedule.calls_back_each_step else "evaluation"
            progress = {"unit": unit, "planned_steps": schedule.steps, "steps": steps}
            self._events.send("steps", progress)
        return None if inner is None else inner(*args, **kwargs)

    def release(self) -> None:
        self._model_calls.release()

    def _evaluate(
        self,
        executor: WrapperExecutor,
        x: torch.Tensor,
        sigma: torch.Tensor,
        model_options: Options,
        *args: object,
        **kwargs: object,
    ) -> torch.Tensor:
        """The PREDICT_NOISE wrapper."""
        record, schedule = self.timeline.begin_evaluation(sigma), self._job.schedule
        if len(self.timeline.evaluations) == 1 and not schedule.is_core:  # core's run all sigmas
            schedule.keep(float(record.sigma))

        def guide(latent: torch.Tensor, options: Options) -> torch.Tensor:
            return executor(latent, sigma, options, *args, **kwargs)

        def dry_run(latent: torch.Tensor, options: Options) -> torch.Tensor:
            marked = {**options.get("transformer_options", {}), DRY_RUN: True}
            return guide(latent, {**options, "transformer_options": marked})

        compute: Guide = partial(self._compute, record, guide)
        for method in reversed(self._methods):
            compute = partial(method.evaluate, Evaluation(record, compute, dry_run))
        denoised = compute(x, model_options)
        decision = Decision(Reason.OTHER_CACHE) if self._job.core_cache else record.decision
        if decision and not record.calls:
            record.calls = [call.skipped(decision) for call in self._last_calls]
        return denoised

    def _compute(
        self, record: EvaluationRecord, guide: Guide, x: torch.Tensor, options: Options
    ) -> torch.Tensor:
        """Runs the guider, and files its model calls under `record`."""
        with self._model_calls.recorded(record) as calls:
            denoised = guide(x, options)
        calls.sort(key=lambda call: call.conditioning)  # threads end in any order
        self._last_calls = calls or self._last_calls
        record.calls = [call for call in record.calls if not call.decision.reuse] + calls
        if record is not self.timeline.evaluations[-1]:
            record.decide(Decision(Reason.COMPUTED_LATE))
        return denoised
