"""Turns a few trials into the fidelity that nine pictures in ten will have, for any budget.

A trial of n pictures with b' real evaluations scored d. Another budget b is expected to score

    d + slope * (shape(b) - shape(b')).

For a profile, the shape is the planner's simulation. For the others it is 20 log10(b / (N - b)),
which is how euler with b of N steps behaves. The slope is cautious in both directions. The mean
over the trials, less `margin_of` them, is the promise.

Scores are kept as if pictures had no rounding. Bytes differ by whole levels, so an error of e
levels shows as a mean square of about sqrt(e^4 + 2 e^2 / pi), which matters from 45 dB on.
"""

import math
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np

from ..profiles.trials import FEW_STEPS, margin_of
from .lesson import Kind, Lesson, Score

# These are the slopes towards more evaluations and towards fewer. docs/benchmarks.md says on which
# models they and the constants below were chosen.
SLOPES: dict[Kind, tuple[float, float]] = {
    "profile": (0.8, 1.15),
    "default": (1.0, 2.5),
    "shorter": (1.0, 1.5),
}
# With no simulation behind them, more evaluations are trusted for at most this many dB. It is twice
# that for a model whose own noise is under ROUGH of its answers, since that noise is a ceiling.
LARGEST_GUESS, ROUGH = 8.0, 0.005
LUCK = (-12.0, 4.0)  # A picture counts as at most this far from the median, in dB.
IN_SAMPLE_BIAS = 3.0  # A profile does this many dB better on a picture that it has learned from.
DIFFICULTY_SLOPE = 1.0  # A picture loses this many dB for each dB by which its forecasts miss more.
UNEXPLAINED = 9.0  # One picture in ten is this many dB under its own estimate.
STRANGE = 8.0  # Forecasts that miss by this many dB more than in any trial are of something new.


def without_rounding(decibels: float) -> float:
    square = 255**2 * 10 ** (-decibels / 10)
    return 10 * math.log10(255**2 * (math.hypot(square, 1 / math.pi) + 1 / math.pi) / square**2)


def with_rounding(decibels: float) -> float:
    square = 255**2 * 10 ** (-decibels / 10)
    return 10 * math.log10(255**2 / math.sqrt(square**2 + 2 * square / math.pi))


@dataclass(frozen=True)
class Choice:
    kind: Kind
    evaluations: int
    mean: float = math.inf
    tenth_percentile: float = math.inf


class Chooser:
    def __init__(self, lesson: Lesson, least_default: int) -> None:
        """The default policy needs `least_default` real evaluations."""
        self._lesson, self._count = lesson, lesson.evaluations
        self._least: dict[Kind, int] = {"profile": 2, "default": least_default, "shorter": 2}

    def expected(self, kind: Kind, budget: int) -> Choice | None:
        """Returns None for a plan that no trial has tried."""
        scores = self._scores(kind)
        if not scores or not self._least[kind] <= budget < self._count:
            return None
        values: list[float] = []
        for score in scores:
            change, bias = self._change(score, budget), IN_SAMPLE_BIAS * (not score.is_held_out)
            values += [decibels + change - bias for decibels in score.decibels]
        # An easy picture says nothing of the hard ones, and the margin allows for one that tips.
        values = np.clip(values, *np.add(median(values), LUCK)).tolist()
        return Choice(kind, budget, fmean(values), fmean(values) - margin_of(values))

    def curve(self) -> list[Choice]:
        """Returns the best plan for each budget, with the cheapest first."""
        budgets = range(2, self._count)
        options = ([c for kind in SLOPES if (c := self.expected(kind, b))] for b in budgets)
        return [max(each, key=lambda choice: choice.tenth_percentile) for each in options if each]

    def cheapest(self, target: float) -> Choice:
        fitting = (choice for choice in self.curve() if choice.tenth_percentile >= target)
        return next(fitting, Choice("plain", self._count))

    def next_trials(self, target: float, kinds: list[Kind]) -> list[tuple[Kind, int]]:
        """Returns the trials worth making on one more picture, the most useful first.

        The first of `kinds` is tried near where it should meet the target. A rival is tried on the
        first picture, and again only while the first kind is not the best.
        """
        main, *rivals = kinds
        most = min(self._count // 2 + bool(self._lesson.scores), self._count - 1)
        # A profile from one or two pictures is unsteady with many evaluations, so it gets few.
        largest = min(most, max(FEW_STEPS // 2, self._count // 3))
        options = (self.expected(main, budget) for budget in range(2, largest))
        met = (each.evaluations for each in options if each and each.tenth_percentile >= target)
        first = self._count // (2 if self._count < FEW_STEPS else 4)
        budget = next(met, largest) if self._scores(main) else first
        leader = self.cheapest(target).kind
        if not self._lesson.scores:
            rivals = rivals[:1]
        elif leader in rivals:
            rivals = [next((kind for kind in rivals if not self._scores(kind)), leader)]
        else:
            rivals = []
        trials = [(kind, max(budget, self._least[kind])) for kind in (main, *rivals)]
        return [(kind, budget) for kind, budget in trials if budget <= most]

    def excess(self, difficulty: float) -> float:
        """Returns how much more a run's forecasts have missed than the trials' did."""
        usual = [s.difficulty for s in self._scores("profile") if s.difficulty is not None]
        return difficulty - fmean(usual or [0])

    def _scores(self, kind: Kind) -> list[Score]:
        has_plan = kind != "profile" or self._lesson.profile is not None
        return [score for score in self._lesson.scores if score.kind == kind and has_plan]

    def _change(self, score: Score, budget: int) -> float:
        budgets, (up, down) = np.array([score.evaluations, budget]), SLOPES[score.kind]
        as_fewer_steps = float(np.diff(20 * np.log10(budgets / (self._count - budgets)))[0])
        roughness = self._lesson.profile.roughness if self._lesson.profile else None
        is_smooth = roughness is not None and roughness[0] < ROUGH**2
        least = min(as_fewer_steps, LARGEST_GUESS * (1 + is_smooth))
        if score.kind != "profile":
            return least * (up if least > 0 else down)
        known, simulated = np.array(self._lesson.simulated).T
        change = float(np.diff(np.interp(budgets, known, np.maximum.accumulate(simulated)))[0])
        # One picture that tipped over can flatten the simulation, but more evaluations still help.
        return max(up * change, least) if least > 0 else min(down * change, least)
