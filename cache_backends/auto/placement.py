"""Placing: chooses which of a run's evaluations are real.

Each evaluation has a place on an axis along which velocities change about evenly (`progress`).
The budget is spread over that axis in equal gaps, and spread again after each real evaluation.
"""

import math

import numpy as np

from .policy import EvaluationSchedule

LEAST_EVALUATIONS = 6
# These shape `progress`. docs/benchmarks.md says on which models they were chosen.
OFFSET, ENDING_WEIGHT, RANK_WEIGHT = 1.2, 0.5, 0.3


def required_evaluations(schedule: EvaluationSchedule) -> list[int]:
    """Lists the two ends of each stretch between restarts, which interpolation needs."""
    before_restarts = (index - 1 for index in schedule.restarts)
    return sorted({0, len(schedule) - 1, *schedule.restarts, *before_restarts})


def evaluation_budget(schedule: EvaluationSchedule, speedup: float) -> int:
    wanted = math.floor(len(schedule) / speedup + 1e-9)
    least = LEAST_EVALUATIONS + len(required_evaluations(schedule)) - 2
    return min(len(schedule), max(wanted, least))


def progress(schedule: EvaluationSchedule) -> np.ndarray:
    """Returns each evaluation's place, within 0 to 1,.

    The axis is stretched at the start, where the composition is set; at the end, where the last
    noise goes; and wherever the scheduler puts many steps.
    """
    times = schedule.times.clip(max=1)
    signal = np.log(np.sqrt(1 - times) + OFFSET) / np.log(1 + 1 / OFFSET)
    rank = np.unique(-schedule.sigmas.round(6), return_inverse=True)[1]
    steps = np.ptp(signal) * rank / max(1, rank.max())
    places = signal + ENDING_WEIGHT * (1 - times**0.25) + RANK_WEIGHT * steps
    return (places - places.min()) / (1 + ENDING_WEIGHT + RANK_WEIGHT)


class Placement:
    """Spreads what is left of the budget evenly over what is left of the run."""

    def __init__(self, schedule: EvaluationSchedule) -> None:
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
