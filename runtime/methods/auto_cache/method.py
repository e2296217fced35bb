"""Auto Cache: chooses a step policy for the sampler, and lets it answer each evaluation."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from ....cache_backends.auto.config import AutoCacheConfig
from ....cache_backends.auto.forecast import Forecaster
from ....cache_backends.auto.holding import Holder
from ....cache_backends.auto.placement import evaluation_budget
from ....cache_backends.auto.policy import StepPolicy
from ....cache_backends.decision import Decision, Reason
from ....cache_backends.profiles.planning import EvaluationPlan, Planner
from ....cache_backends.profiles.policy import ProfilePolicy
from ....cache_backends.profiles.profile import DoesNotFit, Profile
from ...blocks.memory import MemoryPlan
from ...options import Options
from ...reporting.records import CallRecord, Note
from ...sampling.job import JobOutline, SamplingJob
from ...sampling.method import Evaluation, MethodRun, Nesting
from ...sampling.rehearsal import CannotForecast, Rehearsal
from ...sampling.timeline import Timeline
from ..cache import CacheMethod, CacheRun
from ..diagnosis import BYPASSES_GUIDER
from ..folder import FOLDER
from .conditions import bands_of, conditions_of, response_of
from .policy_run import LATENTS_HELD, PolicyRun

LEAST_WITH_A_PROFILE = 2  # evaluations
PLANS_KEPT = 16


@dataclass(frozen=True)
class AutoCacheMethod(CacheMethod[AutoCacheConfig]):
    nesting = Nesting.SCHEDULE

    profile: Profile | None = None  # It is what the file held, if the config names one that exists.
    # Planning takes up to a second, and ComfyUI keeps this method from queue to queue.
    plans: dict[Hashable, EvaluationPlan] = field(default_factory=dict, compare=False)

    def memory_plan(self, job: JobOutline) -> MemoryPlan | None:
        if self.config.speedup == 1:
            return None
        # A profile keeps every real answer, and may still hand over to the default policy.
        real_answers = job.answers / self.config.speedup if self.profile else 0
        return job.holding(real_answers + LATENTS_HELD)

    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> "AutoCacheRun":
        return AutoCacheRun(self, job, memory)


class AutoCacheRun(CacheRun):
    def __init__(
        self, method: AutoCacheMethod, job: SamplingJob, memory: MemoryPlan | None
    ) -> None:
        super().__init__(method, job, memory)
        self._config, self._plans = method.config, method.plans
        self._run: PolicyRun | None = None
        self._rehearsal: Rehearsal | None = None
        self._profile_policy: ProfilePolicy | None = None
        self._profile_notes: list[Note] = []
        self._pictures_learned: int | None = None  # by a profile that is in use
        if method.config.speedup == 1:
            self.held_back = "speedup is 1. Raise it to turn the cache on"
        elif not job.core_cache:
            try:
                self._rehearsal = rehearsal = job.rehearsal
            except CannotForecast as cause:
                self.held_back = str(cause)
                return
            self._profile_policy = self._policy_from(method.profile)
            if policy := self._profile_policy or self._default_policy(rehearsal):
                self._run = PolicyRun(policy, rehearsal)

    def _budget(self, least: int) -> int:
        """`least` is the fewest real evaluations that the policy can do with."""
        count = len(self.job.rehearsal.schedule)
        wanted = math.floor(count / self._config.speedup + 1e-9)
        if wanted < least:
            remedy = "Use more steps"
            if least > LEAST_WITH_A_PROFILE and self.job.rehearsal.response is not None:
                remedy += ", or a profile from Learn Auto Cache Profile, which needs only 2"
            self.held_back = (
                f"this run has only {count} evaluations, and at least {least} must run the "
                f"model. {remedy}"
            )
        return max(wanted, least)

    def _default_policy(self, rehearsal: Rehearsal) -> StepPolicy | None:
        schedule = rehearsal.schedule
        real = self._budget(evaluation_budget(schedule, math.inf))
        if real == len(schedule):
            return None
        if rehearsal.response is None:
            return Holder(schedule, real)
        return Forecaster(schedule, rehearsal.response, real, self.job.mask)

    def _policy_from(self, profile: Profile | None) -> ProfilePolicy | None:
        job, name = self.job, self._config.profile
        if not name:
            return None
        try:
            if profile is None:
                raise DoesNotFit(
                    f"there is no {name}.json in models/{FOLDER}. Make it with Learn Auto Cache "
                    "Profile"
                )
            entry = profile.for_run(conditions_of(job))
        except DoesNotFit as cause:
            text = f"it used the default policy and not the profile {name!r}, because {cause}."
            self._profile_notes.append(Note(text, is_warning=True))
            return None
        schedule, response = job.rehearsal.schedule, response_of(job)
        budget = self._budget(LEAST_WITH_A_PROFILE)
        key = (entry.conditions, response.tobytes(), budget)
        if key not in self._plans:
            if len(self._plans) >= PLANS_KEPT:
                self._plans.clear()
            self._plans[key] = Planner(entry.statistics, schedule, response).plan(budget)
        self._pictures_learned = entry.statistics.pictures
        return ProfilePolicy(
            self._plans[key], schedule, response, bands_of(job), job.mask, entry.changes
        )

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        denoised = (self._run or MethodRun()).evaluate(evaluation, x, options)
        if self._run and self._run.unforeseen_sigma is not None:
            evaluation.record.decide(Decision(Reason.FALLBACK))
            self.held_back = (
                f"the sampler asked for an unforeseen sigma, {self._run.unforeseen_sigma:.4g}, so "
                "every step from there on was computed. Another node changes the steps while they "
                "run: remove it, or use Apply Cache-DiT"
            )
        elif not (self._run or self.job.core_cache):
            evaluation.record.decide(Decision(Reason.DISABLED))
        return denoised

    def release(self) -> None:
        if self._run:
            self._run.release()
        if self._profile_policy and (cause := self._profile_policy.fallback_cause):
            text = (
                f"it left the profile for the default policy, because {cause}. Learn a profile on "
                "this workflow."
            )
            self._profile_notes.append(Note(text, is_warning=True))
        self._profile_policy = None

    def title(self) -> str:
        if (pictures := self._pictures_learned) is None:
            return super().title()
        learned = "1 picture" if pictures == 1 else f"{pictures} pictures"
        return f"{super().title()} (profile {self._config.profile!r}, learned from {learned})"

    def setup_notes(self) -> list[Note]:
        return self._profile_notes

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
