"""Repaying: how far the sampler's latent is from where our best estimates would have put it.

A sampler that adds no noise is linear in the velocities that it is given (`policy.py` has the
symbols). With R the response, its latent at evaluation k is

    x[k] = (a multiple of the start latent) + sum over j < k of R[k, j] * given[j].

On a skipped evaluation j it is given a forecast. Later real evaluations yield a better estimate of
that velocity, but the sampler has moved on. So it is owed

    debt[k] = sum over j < k of R[k, j] * (estimate[j] - given[j]).

The model is run at x[k] + debt[k], which is where the better estimates lead. A correction inside
an answer would enter a multistep sampler's history, so the sampler is repaid once, in the last one.

Each estimate and each given velocity is a weighted sum of a few known tensors. The account
holds those weights, so revising an estimate needs no tensor arithmetic.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
import torch

RESULT = -1  # As an index of the response, it stands for the sampler's result.


def weighted_sum(weights: Iterable[float], tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    (weight, tensor), *others = zip(weights, tensors, strict=True)
    total = tensor * float(weight)
    for weight, tensor in others:
        total.add_(tensor, alpha=float(weight))
    return total


class Debt(ABC):
    """The account of one run. A subclass keeps the known tensors, in the way that suits it."""

    def __init__(self, response: np.ndarray, shape: tuple[int, ...], mask: torch.Tensor | None):
        """`shape` ends in (velocities, known tensors). Values where `mask` is 0 may not move."""
        self.given, self.estimated = np.zeros((2, *shape))
        self._response, self._mask = response, mask
        self._last_response = float(response[0, RESULT, -1])

    def owed(self, response: np.ndarray, known: list[int] | slice) -> np.ndarray:
        """Returns a debt as weights on the `known` tensors, from one row of the response."""
        return response @ (self.estimated[..., known] - self.given[..., known])

    @abstractmethod
    def at(self, index: int) -> torch.Tensor | float:
        """Returns the debt in the latent of this evaluation, or in the `RESULT`."""

    def shift(self, index: int) -> torch.Tensor | float:
        """Returns what to add to the sampler's latent to get the one that the model should see."""
        # A soft mask scales a velocity once as it leaves the model, and once more in the latent.
        return self.at(index) if self._mask is None else self.at(index) * self._mask**2

    def repaid(self, velocity: torch.Tensor) -> torch.Tensor:
        """Returns the last evaluation's velocity, changed so that the result gets its debt."""
        velocity = velocity.clone()
        velocity[0] += self.at(RESULT) / self._last_response
        return velocity


class RecentDebt(Debt):
    """It knows the start latent and the latest real velocities, so its memory does not grow."""

    def __init__(self, response: np.ndarray, scales: np.ndarray, mask: torch.Tensor | None) -> None:
        super().__init__(response, (len(scales), len(scales) + 1), mask)
        # They are listed by evaluation. The start latent comes first, under the number `start`.
        self.velocities: dict[int, torch.Tensor] = {}
        self.start = len(scales)
        self._scales = scales
        # The debt of the dropped velocities is kept twice: for the latent, and for the result.
        self._settled: torch.Tensor | float = 0.0
        self._settled_in_result: torch.Tensor | float = 0.0

    def forecast(self, index: int, known: list[int], weights: np.ndarray) -> torch.Tensor:
        self.given[index, known] = self.estimated[index, known] = weights
        return weighted_sum(weights, (self.velocities[real] for real in known))

    def revise(self, skipped: list[int], known: list[int], weights: np.ndarray) -> None:
        self.estimated[skipped] = 0
        self.estimated[np.ix_(skipped, known)] = weights

    def at(self, index: int) -> torch.Tensor | float:
        weights = self._weights(index).ravel()
        parts = (part for velocity in self.velocities.values() for part in velocity)
        kept = weighted_sum(weights, parts) if weights.any() else 0.0
        if index == RESULT:
            return kept + self._settled_in_result
        return kept + self._settled * float(self._scales[index])

    def drop_oldest(self, index: int) -> None:
        """Lets the next velocity take over the oldest one's weights, and settles the difference.

        Multistep samplers go on reweighting that difference for a few steps. So its share of the
        latent is taken as it stands at `index`, and its share of the result is kept exactly.
        """
        _, oldest, heir, *_ = self.velocities
        now, in_result = self._weights(index)[1] / self._scales[index], self._weights(RESULT)[1]
        difference = self.velocities.pop(oldest) - self.velocities[heir]
        self._settled += weighted_sum(now, difference)
        self._settled_in_result += weighted_sum(in_result, difference)
        for weights in (self.given, self.estimated):
            weights[:, heir] += weights[:, oldest]

    def _weights(self, index: int) -> np.ndarray:
        """Returns the debt as (kept velocities, parts)."""
        return self.owed(self._response[:, index], list(self.velocities)).T
