"""The default policy, which runs a whole sampling job on a budget of model evaluations.

`placement.py` says which evaluations are real. For a skipped one, `kriging.py` forecasts the
velocity from the start latent and the last real ones. The next real one lets the skipped ones be
interpolated, which is far more exact, and `debt.py` repays the difference. Where `alarm.py` finds
that forecasts have failed, skipped evaluations are computed after all.
"""

from collections import deque

import numpy as np
import torch

from ..decision import Decision, Reason
from .alarm import Alarm
from .debt import RecentDebt
from .kriging import KrigingRules
from .placement import placed
from .policy import EvaluationSchedule, Request

WINDOW = 3  # An estimate rests on this many real evaluations.
KEPT_REQUESTS = 3  # This many skipped evaluations can still be computed afterwards.
# Failures may take back this share of the saving. Past that, fewer steps would have done better.
SPARE_SHARE = 0.5
# A latent is off mostly in the details that are just being decided. The denoised latent follows
# this share of such an error, once the signal is well over `LEAST_SIGNAL` times the offset.
FOLLOWED_SHARE, LEAST_SIGNAL = 0.65, 10
LARGEST_GAIN = 6.0  # It bounds the change of a velocity for each unit that the latent was off.


class Forecaster:
    def __init__(
        self,
        schedule: EvaluationSchedule,
        response: np.ndarray,
        real: list[int],
        mask: torch.Tensor | None = None,
    ) -> None:
        """`mask` is 1 where the sampler may change the latent."""
        self._schedule, self._real, self._rules = schedule, real, KrigingRules(schedule)
        self._alarm = Alarm(schedule, response, self._rules)
        self._debt, self._parts = RecentDebt(response, schedule.scales, mask), len(response)
        self._skipped: deque[tuple[int, torch.Tensor, Request]] = deque(maxlen=KEPT_REQUESTS)
        self._has_failed_before = False
        self._spare = int(SPARE_SHARE * (np.count_nonzero(response[0, -1]) - len(real)))
        if len(response) > 1:  # cfg_pp magnifies a miss so much that a picture would be ruined.
            self._spare = 2 * len(schedule)
        self._index = self._stretch_start = 0

    def predict(self, x: torch.Tensor, request: Request) -> tuple[torch.Tensor, Decision]:
        index = self._index
        self._index += 1
        if index == 0:
            start = x / float(self._schedule.scales[0])
            self._debt.velocities[self._debt.start] = start.expand(self._parts, *x.shape)
        if index not in self._real:
            known = self._known()
            velocity = self._debt.forecast(index, known, self._rules.weights(known, [index])[0])
            shifted, decision = x + self._debt.shift(index), Decision(Reason.FORECAST)
            request.skip(shifted, self._schedule.denoised(index, shifted, velocity))
        if index not in self._real and not request.has_changed:
            self._skipped.append((index, x.clone(), request))
        else:
            self._debt.given[index] = self._debt.estimated[index] = 0
            velocity, decision = self._compute(index, x, request)
        if index == len(self._schedule) - 1:
            velocity = self._debt.repaid(velocity)
        return self._schedule.denoised(index, x, velocity), decision

    def _compute(
        self, index: int, x: torch.Tensor, request: Request
    ) -> tuple[torch.Tensor, Decision]:
        # Old velocities are dropped here and no sooner, because revising an estimate needs them.
        while len(self._debt.velocities) > 1 + WINDOW:
            self._debt.drop_oldest(index)
        velocity, shift = self._evaluate(index, x, request)
        reason, miss = Reason.BUDGET, None
        if index in self._schedule.restarts:
            self._restart(index)
        elif request.has_changed:
            reason = Reason.REQUEST_CHANGED
            self._compute_skipped(1)
            self._restart(index)
        else:
            miss, has_failed = self._test(index, velocity)
            if has_failed and self._skipped:
                reason, has_failed = Reason.FORECAST_MISSED, False
                if self._spare > len(self._skipped):
                    self._spare -= len(self._skipped) + 1
                    self._compute_skipped(KEPT_REQUESTS)
                    velocity, shift = self._evaluate(index, x, request)  # The debt has changed.
                    _, has_failed = self._test(index, velocity)
                if self._has_failed_before:  # It is no single switch, so the rest gets more.
                    left = sum(real > index for real in self._real)
                    more = max(0, min(left, self._spare))
                    self._real = placed(self._schedule, 1 + left + more, index)
                    self._spare -= more
                self._has_failed_before = True
            if has_failed:
                self._restart(index)
            elif miss is not None:
                self._alarm.accept(self._known()[1:], index, miss)
        self._skipped.clear()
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
        self._alarm.forget()

    def _evaluate(
        self, index: int, x: torch.Tensor, request: Request
    ) -> tuple[torch.Tensor, torch.Tensor | float]:
        shift = self._debt.shift(index)
        x = x + shift
        return self._schedule.velocity(index, x, request.compute(x)), shift

    def _known(self) -> list[int]:
        """Lists what estimates rest on: the start latent, and the last velocities since a jump."""
        start, *real = self._debt.velocities
        return [start, *[index for index in real if index >= self._stretch_start][-WINDOW:]]

    def _test(self, index: int, velocity: torch.Tensor) -> tuple[float | None, bool]:
        known = {real: self._debt.velocities[real] for real in self._known()}
        return self._alarm.test(known, index, velocity)

    def _learn(
        self, index: int, velocity: torch.Tensor, shift: torch.Tensor | float
    ) -> torch.Tensor:
        """Interpolates the last two gaps again, and corrects `velocity` for what that shows."""
        velocities = self._debt.velocities
        velocities[index] = velocity
        known = self._known()
        if skipped := [j for j in range(known[1], index) if j not in known]:
            self._debt.revise(skipped, known, self._rules.weights(known, skipped))
        # Revising has moved the debt since the model ran, so the velocity follows by an assumed
        # gain. That gain is capped, because it diverges as t goes to 0.
        time, scale = float(self._schedule.times[index]), float(self._schedule.scales[index])
        signal = max(1 - time, 0) + LEAST_SIGNAL * self._schedule.offset
        gain = min((1 - FOLLOWED_SHARE / signal) / time, LARGEST_GAIN)
        velocities[index] = velocity + gain / scale * (self._debt.shift(index) - shift)
        return velocities[index]
