"""One learning queue of Speed Up: the plain run, a trial or two, and what they add to a lesson."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from comfy.sd import VAE

from ....cache_backends.auto.own_sigmas import can_refine
from ....cache_backends.auto.placement import least_evaluations
from ....cache_backends.profiles.planning import Planner
from ....cache_backends.profiles.policy import ProfilePolicy
from ....cache_backends.profiles.profile import Conditions, DoesNotFit, Entry
from ....cache_backends.profiles.recording import TooCostly
from ....cache_backends.profiles.stored import StoredEntry
from ....cache_backends.speed_up.choosing import Chooser, without_rounding
from ....cache_backends.speed_up.lesson import QUEUES, Kind, Lesson, Score
from ...sampling.job import SamplingJob
from ...sampling.method import SampleAgain
from ..auto_cache.conditions import MOST_EVALUATIONS
from ..auto_cache.watching import WatchedRun
from . import store
from .identity import Weights
from .policies import planner_for, policy_for

EXTRA_SHARE = 0.5  # Trials may add this share of the plain run's evaluations.
SIMULATED_BUDGETS, MOST_PICTURES = 8, 16


def first_lesson(conditions: Conditions, others: tuple[Lesson, ...]) -> Lesson:
    """A job with too few evaluations for any trial is settled at once."""
    queues = 1 if any(not other.queues_left for other in others) else QUEUES
    return Lesson(conditions=conditions, queues_left=queues * (len(conditions.times) > 3))


class LearningQueue(WatchedRun):
    def __init__(
        self, job: SamplingJob, conditions: Conditions, lesson: Lesson, others: tuple[Lesson, ...]
    ) -> None:
        super().__init__(job)
        self._conditions, self._lesson = conditions, lesson
        # The lesson's own profile comes first, and then the latest one that reaches this job.
        entries = (each.entry_for(conditions) for each in (lesson, *reversed(others)))
        self._before = next(filter(None, entries), None)
        self._trials: list[tuple[Score, torch.Tensor]] = []

    def try_fast_runs(self, plain: torch.Tensor, target: float, sample_again: SampleAgain) -> None:
        job, schedule, lesson = self._job, self.path.schedule, self._lesson
        new = self.entry(self._conditions, plain, self.path.result_hash())
        if new.runs[0] in lesson.runs:
            raise DoesNotFit("it has learned from this very picture already. Change the seed")
        if self._before and self._before.changes != new.changes:
            self._before = None
        new = new.with_roughness_of(self._before)
        chooser = Chooser(lesson, least_evaluations(schedule))
        for kind, budget in chooser.next_trials(target, self._kinds()):
            most = math.floor(EXTRA_SHARE * len(schedule))
            if self.extra_evaluations + budget - (new.statistics.roughness is not None) > most:
                continue
            plan = planner_for(job, self._before or new).plan(budget) if kind == "profile" else None
            policy = policy_for(job, kind, budget, plan)
            with suppress(TooCostly):  # Its forecasts failed, so it is no candidate.
                fast, new = self.tried(policy, new, sample_again, most)
                is_held_out = kind != "profile" or self._before is not None
                difficulty = None
                if isinstance(policy, ProfilePolicy) and is_held_out:
                    difficulty = policy.follower.difficulty()
                score = Score(
                    kind=kind,
                    evaluations=budget,
                    decibels=(0.0,),
                    difficulty=difficulty,
                    is_held_out=is_held_out,
                )
                self._trials.append((score, fast))
        self._new = new

    def store(self, weights: Weights, vae: VAE, plain: torch.Tensor) -> Lesson:
        """Scores the trials, adds them to the lesson as it is stored now, and returns that."""
        scorer, scores = self.scorer(vae, plain), []
        for score, fast in self._trials:
            decibels = (round(without_rounding(each), 2) for each in scorer.decibels(fast))
            scores.append(score.model_copy(update={"decibels": tuple(decibels)[:MOST_PICTURES]}))

        def change(lessons: tuple[Lesson, ...]) -> list[Lesson]:
            now = next((each for each in lessons if each.fits(self._conditions)), None)
            if now and (not now.queues_left or self._new.runs[0] in now.runs):
                self._lesson = now  # Another server was first, and a settled lesson never changes.
                return list(lessons)
            self._lesson = self._added_to(now or self._lesson, scores)
            if now is None:
                return [*lessons, self._lesson]
            return [self._lesson if each is now else each for each in lessons]

        store.update(weights, change)
        return self._lesson

    def _kinds(self) -> list[Kind]:
        rehearsal = self._job.rehearsal
        if rehearsal.response is None or len(rehearsal.schedule) > MOST_EVALUATIONS:
            return ["default"]
        return (
            ["profile", "default", "shorter"]
            if can_refine(rehearsal.schedule)
            else ["profile", "default"]
        )

    def _added_to(self, lesson: Lesson, scores: list[Score]) -> Lesson:
        profile, simulated = None, lesson.simulated[:0]
        if "profile" in self._kinds():
            before = lesson.entry_for(self._conditions) or self._before
            is_like = before is not None and before.changes == self._new.changes
            entry: Entry = before + self._new if before and is_like else self._new
            profile = StoredEntry.of(replace(entry, runs=(), trials=()))
            simulated = _simulated(planner_for(self._job, profile.entry()))
        return Lesson(
            conditions=self._conditions,
            queues_done=lesson.queues_done + 1,
            queues_left=lesson.queues_left - 1,
            runs=(*lesson.runs, *self._new.runs),
            scores=(*lesson.scores, *scores),
            profile=profile,
            simulated=simulated,
        )


def _simulated(planner: Planner) -> tuple[tuple[int, float], ...]:
    """Beyond half of a long run, planning is slow and no trial backs it, so the curve ends."""
    most = min(planner.evaluations - 1, max(12, min(planner.evaluations // 2 + 1, 32)))
    budgets = np.unique(np.geomspace(2, most, SIMULATED_BUDGETS).round().astype(int)).tolist()
    errors = (planner.error_of(planner.plan(budget)) for budget in budgets)
    decibels = (round(-10 * math.log10(error + 1e-30), 2) for error in errors)
    return tuple(zip(budgets, decibels, strict=True))
