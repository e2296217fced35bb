"""Auto Cache: chooses a step policy for the sampler, and lets it answer each evaluation."""

import math

import torch

from ....cache_backends.auto.config import AutoCacheConfig
from ....cache_backends.auto.forecast import Forecaster
from ....cache_backends.auto.holding import Holder
from ....cache_backends.auto.placement import evaluation_budget
from ....cache_backends.auto.policy import StepPolicy
from ....cache_backends.decision import Decision, Reason
from ...blocks.memory import MemoryPlan
from ...options import Options
from ...reporting.records import CallRecord, Note
from ...sampling.job import SamplingJob
from ...sampling.method import Evaluation
from ...sampling.rehearsal import CannotForecast, Rehearsal
from ...sampling.timeline import Timeline
from ..cache import CacheMethod, CacheRun
from ..diagnosis import BYPASSES_GUIDER
from .requests import GuiderRequest, RequestHistory


class AutoCacheMethod(CacheMethod[AutoCacheConfig]):
    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> "AutoCacheRun":
        return AutoCacheRun(self, job)


class AutoCacheRun(CacheRun):
    def __init__(self, method: AutoCacheMethod, job: SamplingJob) -> None:
        super().__init__(method, job, None)
        self._policy: StepPolicy | None = None
        self._rehearsal: Rehearsal | None = None
        self._idle_reason = Reason.DISABLED
        if method.config.speedup == 1:
            self.held_back = "speedup is 1. Raise it to turn the cache on"
        elif not job.core_cache:
            try:
                self._rehearsal = job.rehearsal
            except CannotForecast as cause:
                self.held_back = str(cause)
                return
            self._policy = self._choose_policy(self._rehearsal, method.config.speedup)
            self._expected_sigmas = iter(self._rehearsal.schedule.sigmas.tolist())
            self._history = RequestHistory(self._rehearsal.hooks)

    def _choose_policy(self, rehearsal: Rehearsal, speedup: float) -> StepPolicy | None:
        schedule = rehearsal.schedule
        real = evaluation_budget(schedule, speedup)
        if real > len(schedule) / speedup + 1e-9:
            self.held_back = (
                f"this run has only {len(schedule)} evaluations, and forecasts need {real} of "
                "them to be real. Use more steps, or a lower speedup"
            )
        if real == len(schedule):
            return None
        if rehearsal.response is None:
            return Holder(schedule, real)
        return Forecaster(schedule, rehearsal.response, real, self.job.mask)

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        if self.job.core_cache:
            return evaluation.compute(x, options)
        if self._policy:
            self._check_sigma(float(evaluation.record.sigma))
        if self._policy is None:
            denoised, decision = evaluation.compute(x, options), Decision(self._idle_reason)
        else:
            request = GuiderRequest(self._history, options, evaluation)
            prediction, decision = self._policy.predict(x, request)
            denoised = request.hand_over(prediction)
        evaluation.record.decide(decision)
        return denoised

    def _check_sigma(self, sigma: float) -> None:
        if not math.isclose(sigma, next(self._expected_sigmas, 0), rel_tol=1e-3):
            self.held_back = (
                f"the sampler asked for an unforeseen sigma, {sigma:.4g}, so every step "
                "from there on was computed. Another node changes the steps while they run: "
                "remove it, or use Apply Cache-DiT"
            )
            self._idle_reason = Reason.FALLBACK
            self.release()

    def release(self) -> None:
        if self._policy is not None:
            self._history.answers.clear()
        self._policy = None

    def why_nothing_was_skipped(self, calls: list[CallRecord]) -> str:
        if all(call.stream is None for call in calls):
            return BYPASSES_GUIDER
        steps = self.job.schedule.steps
        return f"all {steps} steps had to be computed. Use more steps; few steps gain little"

    def sampler_adds_noise(self) -> bool:
        return self._rehearsal.adds_noise if self._rehearsal else super().sampler_adds_noise()

    def result_notes(self, timeline: Timeline) -> list[Note]:
        notes = super().result_notes(timeline)
        only_holds = self._rehearsal is not None and self._rehearsal.response is None
        if only_holds and not notes and _sigmas_with(Reason.FORECAST, timeline):
            text = (
                f"forecasts cannot be corrected afterwards under {self.job.schedule.sampler}, so "
                "skipped steps repeat the last one. Expect lower fidelity, or use a sampler such "
                "as euler."
            )
            notes.append(Note(text, is_warning=True))
        if sigmas := _sigmas_with(Reason.REQUEST_CHANGED, timeline):
            text = (
                f"cfg, the conditioning or a patch changed at sigma {sigmas}, so it computed the "
                "steps there."
            )
            notes.append(Note(text))
        if sigmas := _sigmas_with(Reason.FORECAST_MISSED, timeline):
            text = (
                f"its forecasts missed badly at sigma {sigmas}, so it went back and computed "
                "skipped steps. The speed-up is less than you asked for."
            )
            notes.append(Note(text, is_warning=True))
        return notes


def _sigmas_with(reason: Reason, timeline: Timeline) -> str:
    found = (e for e in timeline.evaluations if e.decision and e.decision.reason is reason)
    return ", ".join(f"{float(evaluation.sigma):.3g}" for evaluation in found)
