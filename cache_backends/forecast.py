"""Forecast and repay: a whole sampling run on a budget of model evaluations.

A skipped evaluation gets a forecast from the last real ones. The next real evaluation lets the
skipped ones be interpolated, which is far more exact, and the difference is a debt: how far the
sampler's latent is from where it would have been. The model is always evaluated at latent plus
debt, and the last evaluation pays the debt off. An *answer* is the velocity (x - denoised) / sigma.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from .decision import Decision, Reason
from .kriging import Rules
from .pacing import Course, Pacer

WINDOW = 4  # real evaluations that an estimate rests on
# The share of a small change of the latent that a model takes for noise. It lies between 0, where
# the denoised latent follows the change, and 1, where it ignores it.
NOISE_SHARE = 0.6


@dataclass(frozen=True)
class AutoCacheConfig:
    name: ClassVar[str] = "Auto Cache"

    speedup: float = 2.0

    def __post_init__(self) -> None:
        if not self.speedup >= 1:
            raise ValueError(f"speedup must be 1 or more, not {self.speedup}.")


class Forecaster:
    def __init__(self, course: Course, budget: int, mask: torch.Tensor | None = None) -> None:
        """`mask` is the share of each latent value that the sampler is free to change."""
        self._course, self._mask = course, mask
        self._pacer = Pacer(course, budget)
        self._rules = Rules(course.time_axes())
        self._index = self._next_real = self._retired_at = 0
        self._answers: dict[int, torch.Tensor] = {}  # of the latest real evaluations
        # [j, i]: the weight of real answer i in what was returned for j, and in the best estimate.
        self._returned, self._estimated = np.zeros((2, len(course), len(course)))
        self._old_debt: torch.Tensor | None = None  # of the answers that are no longer kept

    def predict(
        self, x: torch.Tensor, evaluate: Callable[[torch.Tensor], torch.Tensor]
    ) -> tuple[torch.Tensor, Decision]:
        """The denoised latent for the sampler's next evaluation."""
        index, course = self._index, self._course
        self._index += 1
        sigma = float(course.sigmas[index])
        if index < self._next_real:
            answer, decision = self._forecast(index), Decision(Reason.FORECAST)
        else:
            debt = self._debt(index)
            at = x if debt is None else x + self._masked(debt)
            answer = (at - evaluate(at)) / sigma
            decision = Decision(Reason.BUDGET, self._learn(index, answer))
            if (revised := self._debt(index)) is not None:
                # The answer was for a latent that has just proved to be off by this much.
                off = self._masked(revised if debt is None else revised - debt)
                answer = self._answers[index] = answer.add(off, alpha=NOISE_SHARE / sigma)
        if index == len(course) - 1 and (debt := self._debt(index + 1)) is not None:
            answer = answer + debt / course.response[-1, -1]
        return x - sigma * answer, decision

    def _masked(self, change: torch.Tensor) -> torch.Tensor:
        return change if self._mask is None else change * self._mask**2

    def _known(self, index: int) -> list[int]:
        start = max((restart for restart in self._course.restarts if restart <= index), default=0)
        return [real for real in self._answers if real >= start][-WINDOW:]

    def _forecast(self, index: int) -> torch.Tensor:
        known = self._known(index)
        weights = self._rules.weights(known, [index])[0]
        self._returned[index, known] = self._estimated[index, known] = weights
        return _mix(weights, [self._answers[real] for real in known])

    def _learn(self, index: int, answer: torch.Tensor) -> float | None:
        """Tests the forecasts against a real answer, and revises the recent estimates with it."""
        miss = None
        if known := self._known(index):
            rows = torch.stack([*(self._answers[real] - answer for real in known), answer]).flatten(
                1
            )
            products = np.array((rows @ rows.T).tolist())  # the one read from the device
            if np.isfinite(products).all() and products[-1, -1] > 0:
                miss = math.sqrt(
                    self._rules.test(known, index, products[:-1, :-1] / products[-1, -1])
                )
        self._answers[index] = answer
        known = self._known(index)
        skipped = [j for j in range(known[-3:][0], index) if j not in known]
        if skipped:
            self._estimated[skipped] = 0
            self._estimated[np.ix_(skipped, known)] = self._rules.weights(known, skipped)
        self._next_real = self._pacer.next_after(index, miss if len(known) > 2 else None)
        if len(self._answers) > WINDOW + 1:
            self._retire(index)
        return miss

    def _owed(self, index: int) -> np.ndarray:
        """The weight of each kept answer in the debt at evaluation `index`."""
        kept = list(self._answers)
        return self._course.response[index] @ (self._estimated[:, kept] - self._returned[:, kept])

    def _retire(self, index: int) -> None:
        """Drops the oldest answer, so that memory is flat in the steps.

        The next answer takes over its weights, and only their small difference becomes old debt.
        """
        oldest, heir, *_ = self._answers
        owed = self._owed(index)[0]
        tensors = [self._answers.pop(oldest), self._answers[heir], self._old_debt]
        self._old_debt = _mix([owed, -owed, self._fading(index)], tensors)
        for weights in (self._returned, self._estimated):
            weights[:, heir] += weights[:, oldest]
        self._retired_at = index

    def _fading(self, index: int) -> float:
        """What is left of the old debt. All answers that old fade alike, as the first one does."""
        if self._old_debt is None:
            return 0.0
        now, then = self._course.response[[index, self._retired_at], 0]
        return float(now / then) if then else 0.0

    def _debt(self, index: int) -> torch.Tensor | None:
        weights = [*self._owed(index), self._fading(index)]
        return _mix(weights, [*self._answers.values(), self._old_debt]) if any(weights) else None


def _mix(weights: Iterable[float], tensors: Iterable[torch.Tensor | None]) -> torch.Tensor:
    pairs = [
        (float(w), tensor) for w, tensor in zip(weights, tensors, strict=True) if tensor is not None
    ]
    total = pairs[0][1] * pairs[0][0]
    for weight, tensor in pairs[1:]:
        total.add_(tensor, alpha=weight)
    return total
