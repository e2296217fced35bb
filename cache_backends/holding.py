"""Auto Cache under samplers that add fresh noise, where forecast and repay does harm.

A later evaluation has seen noise that the skipped steps had not, so interpolating from it pays the
wrong debt. This holds the last real velocity instead, with the real evaluations evenly spaced.
"""

from collections.abc import Callable

import numpy as np
import torch

from .decision import Decision, Reason
from .pacing import Course


class Holder:
    def __init__(self, course: Course, budget: int) -> None:
        self._sigmas, required = course.sigmas, course.required()
        even = np.linspace(0, len(course) - 1, budget - len(required) + 2).round()
        self._real = required | set(even.astype(int).tolist())
        self._index = 0
        self._velocity: torch.Tensor | None = None

    def predict(
        self, x: torch.Tensor, evaluate: Callable[[torch.Tensor], torch.Tensor]
    ) -> tuple[torch.Tensor, Decision]:
        index, sigma = self._index, float(self._sigmas[self._index])
        self._index += 1
        if index not in self._real and self._velocity is not None:
            return x - sigma * self._velocity, Decision(Reason.FORECAST)
        denoised = evaluate(x)
        self._velocity = (x - denoised) / sigma
        return denoised, Decision(Reason.BUDGET)
