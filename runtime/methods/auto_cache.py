"""Auto Cache: chooses a step policy for the sampler, and lets it answer each evaluation."""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch

from ...cache_backends.auto.config import AutoCacheConfig
from ...cache_backends.auto.default import default_policy
from ...cache_backends.auto.placement import least_evaluations, placed
from ...cache_backends.auto.policy import StepPolicy
from ...cache_backends.deciding.choosing import near, paired_loss
from ...cache_backends.deciding.learned import Learned
from ...cache_backends.deciding.records import Recipe
from ...cache_backends.decision import Decision, Reason
from ...cache_backends.profiles.policy import ProfilePolicy
from ...cache_backends.profiles.profile import DoesNotFit
from ..blocks.memory import MemoryPlan
from ..options import Options
from ..reporting.records import CallRecord, Note, counted
from ..sampling.job import JobOutline, SamplingJob
from ..sampling.method import Evaluation, MethodRun, Nesting
from ..sampling.rehearsal import CannotForecast, Rehearsal
from ..sampling.timeline import Timeline
from .cache import CacheMethod, CacheRun
from .checks.conditions import MOST_EVALUATIONS, conditions_of, response_of, settings_of
from .checks.recipes import policy_for
from .diagnosis import BYPASSES_GUIDER
from .forecasting.policy_run import LATENTS_HELD, PolicyRun
from .stores.profile_files import why_missing

LEAST_WITH_A_PROFILE = 2  # It counts real evaluations.
# A shorter run saves too little for a forecast's error, least of all where that cannot be repaid.
SHORTEST_RUN, SHORTEST_TO_HOLD = 8, 12  # They count evaluations.
LARGEST_LOSS = 1.0  # A profile that its trials put this many dB under the default is not used.
LARGEST_CFG_PP, LARGEST_GAIN = 2.0, 150
LARGE_MISS, LONG_SHARE = 0.3, 1 / 3  # Such misses, through this share of a run, get a warning.


@dataclass(frozen=True)
class AutoCacheMethod(CacheMethod[AutoCacheConfig]):
    nesting = Nesting.SCHEDULE

    profile: Learned | None = None  # It is what the file held, if the config names one that exists.

    def memory_plan(self, job: JobOutline) -> MemoryPlan | None:
        if self.config.speedup == 1:
            return None
        # A profile keeps every real answer, and may still hand over to the default policy.
        can_follow = self.profile and job.answers <= 2 * MOST_EVALUATIONS
        real_answers = job.answers / self.config.speedup if can_follow else 0
        return job.holding(real_answers + LATENTS_HELD)

    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> "AutoCacheRun":
        return AutoCacheRun(self, job, memory)


class AutoCacheRun(CacheRun):
    def __init__(
        self, method: AutoCacheMethod, job: SamplingJob, memory: MemoryPlan | None
    ) -> None:
        super().__init__(method, job, memory)
        self._config = method.config
        self._run: PolicyRun | None = None
        self._rehearsal: Rehearsal | None = None
        self._profile_policy: ProfilePolicy | None = None
        self._profile_notes: list[Note] = []
        self._given_up_at = 0.0
        self._pictures_learned: int | None = None  # by a profile that is in use
        if method.config.speedup == 1:
            self.held_back = "speedup is 1. Raise it to turn the cache on"
        elif not job.core_cache:
            try:
                self._rehearsal = rehearsal = job.rehearsal
            except CannotForecast as cause:
                self.held_back = str(cause)
                return
            if cause_to_compute := _why_misses_are_magnified(job):
                self.held_back = cause_to_compute
                return
            self._profile_policy = self._policy_from(method.profile)
            if policy := self._profile_policy or self._default_policy(rehearsal):
                self._run = PolicyRun(policy, job)

    def _budget(self, least: int) -> int:
        """`least` is the fewest real evaluations that the policy can do with."""
        count, steps = len(self.job.rehearsal.schedule), self.job.schedule.steps
        wanted = math.floor(count / self._config.speedup + 1e-9)
        if wanted < least:
            needed = math.ceil((least + 1) * steps / count)
            remedy = f"Skipping begins at {needed} steps"
            if least < count:
                remedy = f"At these steps, speedup can be {count * 10 // least / 10:g} at most"
            remedy += self._profile_advice()
            self.held_back = f"steps is {steps}, and the model must run {least} times. {remedy}"
        return max(wanted, least)

    def _profile_advice(self) -> str:
        rehearsal = self.job.rehearsal
        can_help = rehearsal.response is not None and len(rehearsal.schedule) > 2
        advice = ". With a profile from Learn Auto Cache Profile, 2 times are enough"
        return advice if can_help and not self._config.profile else ""

    def _default_policy(self, rehearsal: Rehearsal) -> StepPolicy | None:
        count, steps = len(rehearsal.schedule), self.job.schedule.steps
        if count < (fewest := SHORTEST_TO_HOLD if rehearsal.response is None else SHORTEST_RUN):
            needed = math.ceil(fewest * steps / count)
            self.held_back = f"steps is {steps}. Skipping begins at {needed} steps"
            self.held_back += self._profile_advice()
            return None
        if (real := self._budget(least_evaluations(rehearsal.schedule))) >= count:
            return None
        schedule = rehearsal.schedule
        return default_policy(schedule, rehearsal.response, placed(schedule, real), self.job.mask)

    def _policy_from(self, profile: Learned | None) -> ProfilePolicy | None:
        job, name = self.job, self._config.profile
        if not name:
            return None
        try:
            if profile is None:
                raise DoesNotFit(why_missing(name))
            response_of(job)
            entry = profile.entry_for(conditions := conditions_of(job))
            budget = self._budget(LEAST_WITH_A_PROFILE)
            scores = near(settings_of(job, conditions), profile.scores)
            has_rival = least_evaluations(job.rehearsal.schedule) <= budget < len(conditions.times)
            if has_rival and (loss := paired_loss(scores, budget)) > LARGEST_LOSS:
                raise DoesNotFit(
                    f"the profile did {loss:.0f} dB worse on the same pictures. Learn from more "
                    "pictures, or empty profile"
                )
            policy = policy_for(job, Recipe(kind="profile", evaluations=budget), entry)
        except DoesNotFit as cause:
            text = f"it used the default policy and not the profile {name!r}, because {cause}."
            self._profile_notes.append(Note(text, is_warning=True))
            return None
        self._pictures_learned = entry.pictures
        return cast(ProfilePolicy, policy)

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        denoised = (self._run or MethodRun()).evaluate(evaluation, x, options)
        if self._run and self._run.unforeseen_sigma is not None:
            evaluation.record.decide(Decision(Reason.FALLBACK))
            self.held_back = (
                f"the sampler asked for an unforeseen sigma, {self._run.unforeseen_sigma:.4g}, so "
                "every step from there on was computed. Another node changes the steps while they "
                "run: remove it, or use Apply Cache-DiT"
            )
        elif self._run and self._run.history.gave_up and not self._given_up_at:
            self._given_up_at = float(evaluation.record.sigma)
            self.held_back = (
                f"{self._run.history.gave_up}, so every step from sigma {self._given_up_at:.3g} on "
                "was computed"
            )
        elif not (self._run or self.job.core_cache):
            evaluation.record.decide(Decision(Reason.DISABLED))
        return denoised

    def preview(self, denoised: torch.Tensor) -> torch.Tensor:
        return (self._run or MethodRun()).preview(denoised)

    def release(self) -> None:
        if self._run:
            self._run.release()
        if self._run and self._run.has_started_over:
            self.held_back = (
                f"{self._run.history.gave_up}, so it started over with the plain run. Lower "
                "speedup, or bypass this node"
            )
        if self._profile_policy and (cause := self._profile_policy.follower.fallback_cause):
            text = (
                f"it left the profile for the default policy, because {cause}. Learn a profile on "
                "this workflow."
            )
            self._profile_notes.append(Note(text, is_warning=True))
        self._profile_policy = None

    def title(self) -> str:
        if (pictures := self._pictures_learned) is None:
            return super().title()
        learned = counted(pictures, "picture")
        return f"{super().title()} (profile {self._config.profile!r}, learned from {learned})"

    def setup_notes(self) -> list[Note]:
        return self._profile_notes

    def why_nothing_was_skipped(self, calls: list[CallRecord]) -> str:
        if all(call.stream is None for call in calls):
            return BYPASSES_GUIDER
        if any(call.decision.reason is Reason.REQUEST_CHANGED for call in calls):
            return (
                "cfg, the prompts or the patches changed from each evaluation to the next, so none "
                "could be forecast. Use Apply Cache-DiT, or a sampler and guider that keep them"
            )
        return "every step had to be computed. Lower speedup, or use a sampler such as euler"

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
        if self._run and self._run.history.is_hidden:
            notes.append(Note("The guider calls the model itself, so it ran on real steps only."))
        # A profile knows what misses to expect, and has an alarm of its own.
        if self._pictures_learned is None and (share := _share_missed(timeline)) >= LONG_SHARE:
            text = (
                f"its forecasts missed by over {LARGE_MISS:.0%} through {share:.0%} of the run, so "
                "the picture may differ. Lower speedup, or check it with Measure Fidelity."
            )
            notes.append(Note(text, is_warning=True))
        if self._given_up_at or not any(call.decision.reuse for call in timeline.calls()):
            return notes
        if sigmas := _sigmas_with(Reason.REQUEST_CHANGED, timeline):
            text = (
                f"cfg, the conditioning or a patch changed at sigma {sigmas}, so it computed the "
                "steps there."
            )
            notes.append(Note(text))
        if sigmas := _sigmas_with(Reason.FORECAST_MISSED, timeline):
            text = (
                f"its forecasts missed badly at sigma {sigmas}, so the picture may differ, and "
                "it may have computed more steps than you asked for."
            )
            notes.append(Note(text, is_warning=True))
        return notes


def _why_misses_are_magnified(job: SamplingJob) -> str:
    """A cfg_pp sampler adds all of the guidance on each step, however short that step is."""
    cfg, sigmas = job.cfg or 1, np.array(job.schedule.sigmas)
    gain = (cfg - 1) * np.quantile(sigmas[1:] / np.abs(np.diff(sigmas)).clip(min=1e-4), 0.75)
    if not any(job.rehearsal.hooks) or (cfg <= LARGEST_CFG_PP and gain <= LARGEST_GAIN):
        return ""
    return (
        f"{job.schedule.sampler} at cfg {cfg:g} would magnify a forecast's error enough to ruin "
        "the picture. Lower cfg, or use a sampler such as euler"
    )


def _sigmas_with(reason: Reason, timeline: Timeline) -> str:
    found = (e for e in timeline.evaluations if e.decision and e.decision.reason is reason)
    return ", ".join(f"{float(evaluation.sigma):.3g}" for evaluation in found)


def _share_missed(timeline: Timeline) -> float:
    """Returns the share of the run that lies in gaps whose forecasts missed by much."""
    missed = gap = 0
    for evaluation in timeline.evaluations:
        gap += 1
        if (decision := evaluation.decision) and not decision.reuse:
            if gap > 1 and (decision.distance or 0) > LARGE_MISS:
                missed += gap
            gap = 0
    return missed / max(1, len(timeline.evaluations))
