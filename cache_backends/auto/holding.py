"""Auto Cache under samplers that add fresh noise, where forecast and repay does harm.

A later evaluation has seen noise that the skipped steps had not, so interpolating from it pays the
wrong debt. This holds the last real answer instead.
"""

import torch

from ..decision import Decision, Reason
from .placement import Placement
from .policy import SIGNAL_SHARE, EvaluationSchedule, Request


class Holder:
    def __init__(self, schedule: EvaluationSchedule, budget: int) -> None:
        self._schedule, self._placement, self._left = schedule, Placement(schedule), budget
        self._index = self._next_real = 0
        self._denoised = self._velocity = torch.empty(0)

    def predict(self, x: torch.Tensor, request: Request) -> tuple[torch.Tensor, Decision]:
        index = self._index
        self._index += 1
        is_planned = index == self._next_real
        if not is_planned:
            # The two differ only by the noise added since, which the velocity takes for signal.
            following = self._schedule.denoised(index, x, self._velocity)
            request.skip(x, held := self._denoised.lerp(following, SIGNAL_SHARE))
            if not request.has_changed:
                return held, Decision(Reason.FORECAST)
        self._denoised = denoised = request.compute(x)
        self._velocity = self._schedule.velocity(index, x, denoised)
        self._left -= is_planned
        self._next_real = self._placement.next_after(index, self._left)
        return denoised.clone(), Decision(Reason.BUDGET if is_planned else Reason.REQUEST_CHANGED)
