"""Placing: chooses which of a run's evaluations are real.

Velocities change about evenly along the axis

    u = log((1 - t + offset) / (t + END_OFFSET)),

which is the log of the signal-to-noise ratio with both ends cut short. Interpolating a skipped
evaluation k between real ones i and j costs (u[k] - u[i]) * (u[j] - u[k]) for each unit of its
step's length. Dynamic programming finds the real evaluations that cost the least in all.
"""

import math

import numpy as np

from .policy import EvaluationSchedule

LEAST_EVALUATIONS = 4
END_OFFSET = 0.55
EXTRAPOLATING = 1.7  # After the last real evaluation i, the cost is this times (u[k] - u[i])^2.


def required_evaluations(schedule: EvaluationSchedule) -> list[int]:
    """Lists the first evaluation and both sides of each restart, which no gap may span."""
    return sorted({0, *schedule.restarts, *(index - 1 for index in schedule.restarts)})


def least_evaluations(schedule: EvaluationSchedule) -> int:
    return LEAST_EVALUATIONS + len(required_evaluations(schedule)) - 1


def evaluation_budget(schedule: EvaluationSchedule, speedup: float) -> int:
    wanted = math.floor(len(schedule) / speedup + 1e-9)
    return min(len(schedule), max(wanted, least_evaluations(schedule)))


def placed(schedule: EvaluationSchedule, budget: int, first: int = 0) -> list[int]:
    """Returns `budget` real evaluations from `first` on, or more if restarts need them."""
    times = np.append(schedule.times[first:].clip(max=1), 0)
    # heunpp2 looks ahead and comes back.
    places = np.maximum.accumulate(np.log((1 - times + schedule.offset) / (times + END_OFFSET)))
    lengths, ahead = np.diff(places), (places[:-1] - places[:-1, None]).clip(min=0)
    gaps, endings = (ahead * lengths) @ ahead, EXTRAPOLATING * ahead**2 @ lengths
    gaps[np.tril_indices(len(gaps))] = np.inf
    required = [index - first for index in required_evaluations(schedule) if index > first]
    for index in required:
        gaps[:index, index + 1 :] = endings[:index] = np.inf
    # Of heun's two evaluations at a sigma, the second is the one on the path.
    gaps += 1e-9 * (lengths == 0)
    costs, choices = endings, []
    for _ in range(min(max(budget - 1, len(required)), len(gaps) - 1)):
        totals = gaps + costs
        costs = totals.min(1)
        choices.append(totals.argmin(1))
    real = [0]
    for following in reversed(choices):
        real.append(int(following[real[-1]]))
    return [first + index for index in real]
