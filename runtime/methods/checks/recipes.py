"""Turns a recipe into a step policy, and samples by it."""

import logging
import math
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import torch

from ....cache_backends.auto.default import default_policy
from ....cache_backends.auto.placement import placed, required_evaluations
from ....cache_backends.auto.policy import EvaluationSchedule, StepPolicy
from ....cache_backends.deciding.choosing import forecast_decibels
from ....cache_backends.deciding.records import Recipe
from ....cache_backends.decision import Decision, Reason
from ....cache_backends.profiles.planning import EvaluationPlan, Planner
from ....cache_backends.profiles.policy import HardPlan, ProfilePolicy
from ....cache_backends.profiles.profile import Conditions, DoesNotFit
from ....cache_backends.profiles.recording import Recorder
from ....cache_backends.profiles.stored import StoredEntry
from ...options import Options
from ...sampling.job import SamplingJob
from ...sampling.method import Evaluation
from ..forecasting.policy_run import PolicyRun
from ..forecasting.requests import Answers
from .conditions import bands_of, conditions_of, response_of


@dataclass(frozen=True)
class _Planning:
    """All that a plan depends on. It is hashed by its first field."""

    key: tuple[str, Conditions, bytes]
    entry: StoredEntry = field(compare=False)
    schedule: EvaluationSchedule = field(compare=False)
    response: np.ndarray = field(compare=False)

    @classmethod
    def of(cls, job: SamplingJob, entry: StoredEntry) -> "_Planning":
        response = response_of(job)
        key = (entry.name, conditions_of(job), response.tobytes())
        return cls(key, entry, job.rehearsal.schedule, response)

    def planner(self) -> Planner:
        entry = self.entry.entry().under(self.key[1])
        return Planner(entry.statistics, self.schedule, self.response, entry.changes)


@lru_cache(16)  # Planning takes up to a second.
def _plans(planning: _Planning, recipe: Recipe) -> tuple[EvaluationPlan, HardPlan | None]:
    try:
        with np.errstate(all="ignore"):
            planner, limit = planning.planner(), recipe.more_above
            choose = planner.chosen if limit is None else planner.searched
            plan = planner.plan(recipe.positions or choose(recipe.evaluations))
            more = None if limit is None else planner.with_more(plan)
            if all(np.isfinite(mix).all() for mix in plan.mixes):
                return plan, HardPlan(more, limit) if more and limit is not None else None
    except (ValueError, IndexError, ArithmeticError):
        logging.getLogger("slipstream").debug("Planning failed", exc_info=True)
    raise DoesNotFit("no plan can be made from the numbers in its profile")


def improvement_db(job: SamplingJob, before: StoredEntry, after: StoredEntry, budget: int) -> float:
    """Returns the new plan's gain over the old one, with both simulated on all that is known."""
    recipe = Recipe(kind="profile", evaluations=budget)
    plans = (_plans(_Planning.of(job, entry), recipe)[0] for entry in (before, after))
    old, new = map(_Planning.of(job, after).planner().error_of, plans)
    return max(0.0, 10 * math.log10((old + 1e-30) / (new + 1e-30)))


def _as_for(entry: StoredEntry, job: SamplingJob) -> Conditions:
    """Speed Up's entries name no file, since it knows a model by its weights."""
    return replace(conditions_of(job), parameters=entry.conditions.parameters)


def with_positions(job: SamplingJob, recipe: Recipe) -> Recipe:
    """Fixes where the default policy computes, so that no later placement can move a picture."""
    if recipe.kind != "default" or recipe.positions:
        return recipe
    real = placed(job.rehearsal.schedule, recipe.evaluations)
    return recipe.model_copy(update={"positions": tuple(map(float, real))})


def policy_for(job: SamplingJob, recipe: Recipe, entry: StoredEntry | None) -> StepPolicy | None:
    """Gives None for the plain run. Raises `DoesNotFit` for a recipe of another run."""
    schedule, response = job.rehearsal.schedule, job.rehearsal.response
    if recipe.kind == "plain":
        return None
    if not 2 <= recipe.evaluations <= len(schedule):
        raise DoesNotFit("its evaluations are not those of a faster run")
    if recipe.kind == "default":
        real = sorted(set(map(int, with_positions(job, recipe).positions)))
        if not set(required_evaluations(schedule)) <= set(real) <= set(range(len(schedule))):
            raise DoesNotFit("its steps are those of another run")
        return default_policy(schedule, response, real, job.mask)
    if entry is None:
        raise DoesNotFit("it has no profile to follow")
    if any(entry.conditions.differences(_as_for(entry, job), bool(entry.changes)).values()):
        raise DoesNotFit("its profile is of other settings")
    plan, hard = _plans(_Planning.of(job, entry), recipe)
    bands = bands_of(job)
    return ProfilePolicy(plan, schedule, response_of(job), bands, job.mask, entry.changes, hard)


class RecipeRun(PolicyRun):
    """One run of a picture by a recipe, with all that learning needs of it."""

    def __init__(
        self,
        job: SamplingJob,
        recipe: Recipe,
        entry: StoredEntry | None = None,
        known: Answers | None = None,
    ) -> None:
        self.recipe, self.entry = with_positions(job, recipe), entry
        policy = policy_for(job, self.recipe, entry)
        self.recorder = Recorder(policy, job.rehearsal.schedule, bands_of(job))
        super().__init__(self.recorder, job, known)
        self.evaluations = self._unforeseen = 0  # They count the real ones.
        self.failure = ""  # It says why its forecasts cannot be trusted.
        self._follower = policy.follower if isinstance(policy, ProfilePolicy) else None
        self._misses: list[tuple[float, float, float]] = []

    @property
    def forecast_db(self) -> float | None:
        share = self.recipe.evaluations / len(self.recorder.schedule)
        return forecast_decibels(self._misses, share)

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        try:
            denoised = super().evaluate(evaluation, x, options)
        finally:
            self.evaluations = len(self.recorder.samples) + self._unforeseen
        if (decision := evaluation.record.decision) is None:  # The sampler has left its sigmas.
            evaluation.record.decide(decision := Decision(Reason.FALLBACK))
            self._unforeseen, self.evaluations = self._unforeseen + 1, self.evaluations + 1
        if decision.reason is Reason.FORECAST_MISSED:
            self.failure = "its forecasts missed badly"
        if decision.distance and math.isfinite(decision.distance):
            *earlier, now = (each.time for each in self.recorder.samples)
            before = min((time for time in earlier if time > now), default=now)
            self._misses.append((decision.distance, before, now))
        if self._follower:
            self.failure = self._follower.fallback_cause or self.failure
        self.failure = self.history.gave_up or self.failure
        return denoised

    def drop_policy(self) -> None:
        """Frees the latents that its policy holds, before another run needs the room."""
        self._policy = self._follower = None
        self.history.offsets.clear()
        self.recorder.forget_policy()

    def release(self) -> None:
        super().release()
        self.drop_policy()
