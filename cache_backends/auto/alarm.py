"""Noticing failure: each real velocity v shows how good a forecast f of it would have been.

    miss = |f - v| / |v|

Forecasts have failed if the miss is far above the recent ones, which means that the velocity has
jumped. They have also failed if the miss, over the length of the gap, has thrown the latent off.
"""

from collections import deque

import numpy as np
import torch

from .debt import weighted_sum
from .kriging import KrigingRules
from .policy import EvaluationSchedule

JUMP_RATIO, LEAST_JUMP = 8.0, 0.05  # A jump is this many times the recent misses, and this large.
LARGEST_DRIFT = 0.4  # This bounds a miss times the length of its gap in t.


class Alarm:
    def __init__(self, schedule: EvaluationSchedule, response: np.ndarray, rules: KrigingRules):
        self._schedule, self._response, self._rules = schedule, response, rules
        # The last two misses are each multiplied by t, so that early and late ones compare.
        self._recent: deque[float] = deque(maxlen=2)

    def test(
        self, known: dict[int, torch.Tensor], index: int, velocity: torch.Tensor
    ) -> tuple[float | None, bool]:
        """Returns the miss of a forecast from the `known` tensors, and whether it has failed."""
        _, *real = known
        if not real:
            return None, False
        shares = self._part_shares(max(real), index)
        rows = weighted_sum(shares, torch.stack([*known.values(), velocity]).unbind(1)).flatten(1)
        rows[:-1] -= rows[-1]
        products = np.array((rows @ rows.T).tolist())  # This is the one read from the device.
        # The shorter of the last two velocities is the measure, so that no miss is capped at 1.
        squared_length = min(products[-1, -1], products[-2:, -2:].sum())
        if not (np.isfinite(products).all() and squared_length > 0):
            return None, False
        before, now = self._schedule.times[[max(real), index]]
        jump = max(JUMP_RATIO * max(self._recent, default=np.inf), LEAST_JUMP)
        # cfg_pp takes a large difference of the parts, which also magnifies what follows a drift.
        drift = LARGEST_DRIFT / len(shares) / np.abs(shares).sum() ** 0.5
        limit = min(jump / now, drift / max(before - now, 1e-9))
        miss = self._rules.test(list(known), index, products / squared_length, limit)
        return miss, bool(miss > limit)

    def accept(self, real: list[int], index: int, miss: float) -> None:
        """Counts a miss as usual, unless its sigma has been passed before, which made it easy."""
        if self._schedule.sigmas[index] < self._schedule.sigmas[real].min():
            self._recent.append(miss * self._schedule.times[index])

    def forget(self) -> None:
        self._recent.clear()

    def _part_shares(self, start: int, stop: int) -> np.ndarray:
        """Returns how the sampler mixes a velocity's parts between two evaluations."""
        weights = self._response[:, stop, start:stop].sum(1)
        return weights / weights.sum() if abs(weights.sum()) > 1e-6 else np.eye(len(weights))[0]
