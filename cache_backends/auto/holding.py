"""Auto Cache under samplers that add fresh noise, where forecast and repay does harm.

A later evaluation has seen noise that the skipped steps had not, so interpolating from it pays the
wrong debt. This holds the last real answer instead.
"""

import torch

from ..decision import Decision, Reason
from .policy import EvaluationSchedule, Request

# The denoised latent follows this share of a small change of the latent. The rest is noise.
SIGNAL_SHARE = 0.3


class Holder:
    def __init__(self, schedule: EvaluationSchedule, real: list[int]) -> None:
        self._schedule, self._real, self._index = schedule, real, 0
        self._denoised = self._velocity = torch.empty(0)

    def predict(self, x: torch.Tensor, request: Request) -> tuple[torch.Tensor, Decision]:
        index, is_planned = self._index, self._index in self._real
        self._index += 1
        if not is_planned:
            # The two differ only by the noise added since, which the velocity takes for signal.
            following = self._schedule.denoised(index, x, self._velocity)
            request.skip(x, held := self._denoised.lerp(following, SIGNAL_SHARE))
            if not request.has_changed:
                return held, Decision(Reason.FORECAST)
        self._denoised = denoised = request.compute(x)
        self._velocity = self._schedule.velocity(index, x, denoised)
        return denoised.clone(), Decision(Reason.BUDGET if is_planned else Reason.REQUEST_CHANGED)
