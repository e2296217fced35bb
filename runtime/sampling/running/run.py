"""One sampling run: passes each evaluation through the methods, and records what happens."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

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
from .model_calls import ModelCalls

KEY = "slipstream"
Result = TypeVar("Result")


class Run:
    def __init__(
        self,
        job: SamplingJob,
        methods: list[MethodRun],
        events: PageEvents | None,
        when_computed: Callable[[], None] = lambda: None,
    ) -> None:
        self._job, self._methods, self._events = job, methods, events
        self._when_computed = when_computed
        self.denoised: torch.Tensor | None = None  # The last callback got this.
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
        self, inner: Callable[..., object] | None, step: int, denoised: torch.Tensor, *args: object
    ) -> object:
        self.timeline.called_back()
        if self._events and (steps := self.timeline.steps_since(self._steps_sent)):
            self._steps_sent = steps[-1]["index"] + 1
            schedule = self._job.schedule
            unit = "step" if schedule.calls_back_each_step else "evaluation"
            progress = {"unit": unit, "planned_steps": schedule.steps, "steps": steps}
            self._events.send("steps", progress)
        for method in self._methods:
            denoised = method.preview(denoised)
        self.denoised = denoised
        return None if inner is None else inner(step, denoised, *args)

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
            own, options = _moved(sigma, record.own_sigma, options)
            return recorded(partial(executor, latent, own, options, *args, **kwargs))

        recorded, calls = partial(self._recorded, record), lambda: self._model_calls.count
        compute: Guide = guide
        for method in reversed(self._methods):
            compute = partial(method.evaluate, Evaluation(record, compute, recorded, calls))
        denoised = compute(x, model_options)
        decision = Decision(Reason.OTHER_CACHE) if self._job.core_cache else record.decision
        if record.calls:
            self._when_computed()
        elif decision:
            record.calls = [call.skipped(decision) for call in self._last_calls]
        return denoised

    def _recorded(self, record: EvaluationRecord, function: Callable[[], Result]) -> Result:
        """Runs the guider or a part of it, and files its model calls under `record`."""
        with self._model_calls.recorded(record) as calls:
            result = function()
        calls.sort(key=lambda call: call.conditioning)  # threads end in any order
        self._last_calls = calls or self._last_calls
        record.calls = [call for call in record.calls if not call.decision.reuse] + calls
        if record is not self.timeline.evaluations[-1]:
            record.decide(Decision(Reason.COMPUTED_LATE))
        return result


def _moved(
    sigma: torch.Tensor, own: float | None, options: Options
) -> tuple[torch.Tensor, Options]:
    """Moves an evaluation to another sigma, also in the list in which other nodes look it up."""
    if own is None:
        return sigma, options
    moved, transformer = torch.full_like(sigma, own), options.get("transformer_options", {})
    if (listed := transformer.get("sample_sigmas")) is not None:
        listed = torch.where(listed == sigma[0].to(listed), moved[0].to(listed), listed)
        options = {**options, "transformer_options": {**transformer, "sample_sigmas": listed}}
    return moved, options
