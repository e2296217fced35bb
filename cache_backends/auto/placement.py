"""Placing: chooses which of a run's evaluations are real.

Each evaluation has a place on an axis along which velocities change about evenly (`progress`).
The budget is spread over that axis in equal gaps, and spread again after each real evaluation.

With few evaluations that axis is a bet, and a model on which it fails does better with plain fewer
steps. There the evaluations stay near the sigmas of a shorter schedule (`cautious_positions`).
"""

import math

import numpy as np

from .policy import EvaluationSchedule

LEAST_EVALUATIONS = 6
# These shape `progress`. docs/benchmarks.md says on which models they were chosen.
OFFSET, ENDING_WEIGHT, RANK_WEIGHT = 1.2, 0.5, 0.3
EVEN_BUDGET = 9  # From this many evaluations on, the axis is followed fully.
# A shorter schedule is no rival if a gap, or what it leaves at the end, is this many of our gaps.
LOPSIDED_GAP, LOPSIDED_END = 1.6, 1.1


def required_evaluations(schedule: EvaluationSchedule) -> list[int]:
    """Lists the two ends of each stretch between restarts, which interpolation needs."""
    before_restarts = (index - 1 for index in schedule.restarts)
    return sorted({0, len(schedule) - 1, *schedule.restarts, *before_restarts})


def least_evaluations(schedule: EvaluationSchedule) -> int:
    return LEAST_EVALUATIONS + max(0, len(required_evaluations(schedule)) - 2)


def evaluation_budget(schedule: EvaluationSchedule, speedup: float) -> int:
    wanted = math.floor(len(schedule) / speedup + 1e-9)
    return min(len(schedule), max(wanted, least_evaluations(schedule)))


def progress(schedule: EvaluationSchedule) -> np.ndarray:
    """Returns each evaluation's place, from 0 to 1.

    The axis is stretched at the start, where the composition is set; at the end, where the last
    noise goes; and wherever the scheduler puts many steps.
    """
    times = schedule.times.clip(max=1)
    signal = np.log(np.sqrt(1 - times) + OFFSET) / np.log(1 + 1 / OFFSET)
    rank = schedule.ranks
    if rank is None:
        rank = np.unique(-schedule.sigmas.round(6), return_inverse=True)[1]
    steps = np.ptp(signal) * rank / max(1, rank.max())
    places = signal + ENDING_WEIGHT * (1 - times**0.25) + RANK_WEIGHT * steps
    return (places - places.min()) / (1 + ENDING_WEIGHT + RANK_WEIGHT)


def positions_between(schedule: EvaluationSchedule, budget: int, evenness: float) -> np.ndarray:
    """Returns positions, from a shorter schedule's at `evenness` 0 to those of even gaps at 1."""
    count, places = len(schedule), progress(schedule)
    ranks = np.arange(count)
    axis = evenness * places / places[-1] + (1 - evenness) * ranks / (count - 1)
    last = evenness * (count - 1) + (1 - evenness) * count * (budget - 1) / budget
    positions = np.interp(np.linspace(0, np.interp(last, ranks, axis), budget), axis, ranks)
    # One of the sampler's evaluations has room for only one of ours.
    slots = np.maximum.accumulate(np.ceil(positions.round(2)) - ranks[:budget])
    slots = slots.clip(max=count - budget) + ranks[:budget]
    return positions.round(2).clip(slots - 0.75, slots)


def cautious_positions(
    schedule: EvaluationSchedule, response: np.ndarray, budget: int
) -> np.ndarray | None:
    """Returns positions between the sampler's sigmas, or None where fewer steps are no rival.

    They are one where the sampler is of a higher order than euler, or where gaps of one and two
    steps would be too uneven. They are none if their own gaps are lopsided, as under karras.
    """
    if budget >= EVEN_BUDGET:
        return None
    moves = response[0, 1:-1] / schedule.scales[1:, None]
    is_first_order = np.allclose(np.tril(np.diff(moves, axis=0)), 0, atol=1e-4)
    places, shorter = progress(schedule), positions_between(schedule, budget, 0)
    gaps = np.diff(np.interp(shorter, np.arange(len(places)), places), append=places[-1])
    gaps /= places[-1] / (budget - 1)
    is_lopsided = gaps.max() > LOPSIDED_GAP or gaps[-1] > LOPSIDED_END
    if is_lopsided or (is_first_order and len(schedule) >= 2 * budget):
        return None
    evenness = 1 if is_first_order else max(0.0, 2 * budget / EVEN_BUDGET - 1)
    return positions_between(schedule, budget, evenness)


class Placement:
    """Spreads what is left of the budget evenly over what is left of the run."""

    def __init__(self, schedule: EvaluationSchedule, planned: list[int] | None = None) -> None:
        self._planned = planned and [*planned, len(schedule)]
        self._required = required_evaluations(schedule)
        places = progress(schedule)
        if (np.diff(places) < -1e-6).any():  # heunpp2 looks ahead and comes back.
            places = np.linspace(0, 1, len(schedule))
        self._lengths = np.diff(places).clip(min=0) + 1e-6
        # Of heun's two evaluations at a sigma, the second is the one on the path.
        self._last_at_place = np.searchsorted(places, places + 1e-6) - 1
        # No gap spans a restart, so each takes one whole evaluation.
        self._lengths[[index - 1 for index in schedule.restarts]] = 1e3

    def next_after(self, index: int, left: int) -> int:
        """Returns the next real evaluation, with `left` to spend on those after `index`."""
        if self._planned:
            return next(planned for planned in self._planned if planned > index)
        ahead = [required for required in self._required if required > index]
        if left <= len(ahead):
            return ahead[0] if ahead else index + 1
        lengths = self._lengths[index:]
        if left >= len(lengths):
            return index + 1
        # A step longer than a gap takes only one evaluation, and the other steps share the rest.
        without_longest = np.sort(lengths).cumsum()[::-1][:left]
        gap = (without_longest / np.arange(left, 0, -1)).min()
        shares = (lengths / gap).clip(max=1).cumsum()
        nearest = index + 1 + int(np.abs(shares - 1).argmin())
        return min(int(self._last_at_place[nearest]), ahead[0], index + 1 + len(lengths) - left)
