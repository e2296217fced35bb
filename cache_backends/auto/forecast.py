"""Forecast and repay: a whole sampling run on a budget of model evaluations.

A skipped evaluation gets a forecast from the last real ones. The next real evaluation lets the
skipped ones be interpolated, which is far more exact, and the difference is a debt. The model is
always evaluated at latent plus debt, and the last evaluation pays the debt off.
"""

from collections import deque

import numpy as np
import torch

from ..decision import Decision, Reason
from .debt import Debt, weighted_sum
from .kriging import KrigingRules
from .placement import Placement, progress
from .policy import SIGNAL_SHARE, EvaluationSchedule, Request

WINDOW = 4  # real evaluations that an estimate rests on
KEPT_REQUESTS = 3  # skipped evaluations that can still be computed afterwards
LARGEST_CORRECTION = 3.0  # of a velocity, for each unit that the latent was off
# Forecasts have failed when a miss is this many times the two before it, and not negligible,
JUMP_RATIO, LEAST_JUMP = 8.0, 0.05
# or when a miss times the length of its gap, in t, comes to this.
LARGEST_DRIFT = 0.2


class Forecaster:
    def __init__(
        self,
        schedule: EvaluationSchedule,
        response: np.ndarray,
        budget: int,
        mask: torch.Tensor | None = None,
    ) -> None:
        """`mask` is the share of each latent value that the sampler is free to change."""
        self._schedule, self._mask = schedule, mask
        self._last_response = float(response[0, -1, -1])
        self._placement = Placement(schedule)
        self._rules = KrigingRules(progress(schedule), schedule.sigmas)
        self._debt = Debt(response, schedule.scales)
        self._skipped: deque[tuple[int, torch.Tensor, Request]] = deque(maxlen=KEPT_REQUESTS)
        # Times t, which makes them misses of the denoised latent.
        self._recent_misses: deque[float] = deque(maxlen=2)
        self._left, self._has_failed_before = budget, False
        self._index = self._next_real = self._stretch_start = 0

    def predict(self, x: torch.Tensor, request: Request) -> tuple[torch.Tensor, Decision]:
        index = self._index
        self._index += 1
        if index < self._next_real and not request.has_changed(x):
            self._skipped.append((index, x.clone(), request))
            known = self._known()
            velocity = self._debt.forecast(index, known, self._rules.weights(known, [index])[0])
            return self._schedule.denoised(index, x, velocity), Decision(Reason.FORECAST)
        velocity, decision = self._compute(index, x, request)
        if index == len(self._schedule) - 1:
            velocity = velocity.clone()
            velocity[0] += self._debt.in_result() / self._last_response
        return self._schedule.denoised(index, x, velocity), decision

    def _compute(
        self, index: int, x: torch.Tensor, request: Request
    ) -> tuple[torch.Tensor, Decision]:
        # Only now, when no estimate that can still be revised rests on them.
        while len(self._debt.velocities) > WINDOW:
            self._debt.drop_oldest(index)
        velocity, shift = self._evaluate(index, x, request)
        reason, miss = Reason.BUDGET, None
        self._left -= index == self._next_real
        if index in self._schedule.restarts:
            self._restart(index)
        elif request.has_changed(x):
            reason = Reason.REQUEST_CHANGED
            self._compute_skipped(1)
            self._restart(index)
        else:
            miss, has_failed = self._test(index, velocity)
            if has_failed and self._skipped:
                reason = Reason.FORECAST_MISSED
                self._compute_skipped(KEPT_REQUESTS)
                velocity, shift = self._evaluate(index, x, request)  # now on the right path
                _, has_failed = self._test(index, velocity)
                if self._has_failed_before:  # so it is no single switch
                    self._left *= 2
                self._has_failed_before = True
            if has_failed:
                self._restart(index)
            elif miss is not None and self._is_new_sigma(index):
                self._recent_misses.append(miss * self._schedule.times[index])
        self._skipped.clear()
        self._next_real = self._placement.next_after(index, self._left)
        return self._learn(index, velocity, shift), Decision(reason, miss)

    def _compute_skipped(self, count: int) -> None:
        for index, x, request in list(self._skipped)[-count:]:
            velocity, shift = self._evaluate(index, x, request)
            _, has_failed = self._test(index, velocity)
            if has_failed:
                self._restart(index)
            self._learn(index, velocity, shift)
            self._debt.revise([index], [index], np.ones((1, 1)))

    def _restart(self, index: int) -> None:
        """The velocity has jumped, so earlier ones say nothing of later ones."""
        self._stretch_start = index
        self._recent_misses.clear()

    def _evaluate(
        self, index: int, x: torch.Tensor, request: Request
    ) -> tuple[torch.Tensor, torch.Tensor | float]:
        shift = self._shift(index)
        x = x + shift
        return self._schedule.velocity(index, x, request.compute(x)), shift

    def _shift(self, index: int) -> torch.Tensor | float:
        """From the sampler's latent to the one that the model should see."""
        debt = self._debt.at(index)
        return debt if self._mask is None else debt * self._mask**2

    def _is_new_sigma(self, index: int) -> bool:
        """A forecast for a sigma that has been passed is easier, and no measure of the others."""
        return bool(self._schedule.sigmas[index] < self._schedule.sigmas[self._known()].min())

    def _known(self) -> list[int]:
        return [real for real in self._debt.velocities if real >= self._stretch_start][-WINDOW:]

    def _test(self, index: int, velocity: torch.Tensor) -> tuple[float | None, bool]:
        """By what share of its length a forecast misses this velocity, and if that is a failure."""
        if not (known := self._known()):
            return None, False
        rows = torch.stack([*(self._debt.velocities[real] for real in known), velocity])
        shares = self._debt.part_shares(known[-1], index)
        rows = weighted_sum(shares, rows.unbind(1)).flatten(1)
        rows[:-1] -= rows[-1]
        products = np.array((rows @ rows.T).tolist())  # the one read from the device
        # Squared, of the shorter of the last two velocities, so that no miss is capped at 1.
        length = min(products[-1, -1], products[-2:, -2:].sum())
        if not (np.isfinite(products).all() and length > 0):
            return None, False
        before, now = self._schedule.times[[known[-1], index]]
        jump = max(JUMP_RATIO * max(self._recent_misses, default=np.inf), LEAST_JUMP)
        # cfg_pp takes a large difference of the parts, which also magnifies what follows a drift.
        drift = LARGEST_DRIFT / np.abs(shares).sum() ** 0.5
        limit = min(jump / now, drift / max(before - now, 1e-9))
        miss = self._rules.test(known, index, products[:-1, :-1] / length, limit)
        return miss, bool(miss > limit)

    def _learn(
        self, index: int, velocity: torch.Tensor, shift: torch.Tensor | float
    ) -> torch.Tensor:
        """Interpolates the last two gaps again, and corrects `velocity` for what that shows."""
        velocities = self._debt.velocities
        velocities[index] = velocity
        known = self._known()
        if skipped := [j for j in range(known[-3:][0], index) if j not in known]:
            self._debt.revise(skipped, known, self._rules.weights(known, skipped))
        # The model was asked a little off the path. Near t = 0 the plain factor has no bound.
        time, scale = float(self._schedule.times[index]), float(self._schedule.scales[index])
        gain = min((1 - SIGNAL_SHARE * scale) / time, LARGEST_CORRECTION)
        velocities[index] = velocity + gain / scale * (self._shift(index) - shift)
        return velocities[index]
