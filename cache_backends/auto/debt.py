"""How far the sampler's latent is from where it would be, had it been given the best estimates."""

from collections.abc import Iterable

import numpy as np
import torch


def weighted_sum(weights: Iterable[float], tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    (weight, tensor), *others = zip(weights, tensors, strict=True)
    total = tensor * float(weight)
    for weight, tensor in others:
        total.add_(tensor, alpha=float(weight))
    return total


class Debt:
    """Keeps the latest real velocities, and every other velocity as weights on those."""

    def __init__(self, response: np.ndarray, scales: np.ndarray) -> None:
        """`response[c, k, j]` is how much of velocity j's part c is in the latent at evaluation k.

        The last k stands for the sampler's result.
        """
        self.velocities: dict[int, torch.Tensor] = {}
        self._response, self._scales = response, scales
        # [j, i]: the weight of real velocity i in what the sampler got for j, and in j's estimate.
        self._returned, self._estimated = np.zeros((2, response.shape[2], response.shape[2]))
        # The debt of the velocities that are no longer kept.
        self._settled: torch.Tensor | float = 0.0
        self._settled_in_result: torch.Tensor | float = 0.0

    def forecast(self, index: int, known: list[int], weights: np.ndarray) -> torch.Tensor:
        self._returned[index, known] = self._estimated[index, known] = weights
        return weighted_sum(weights, (self.velocities[real] for real in known))

    def revise(self, skipped: list[int], known: list[int], weights: np.ndarray) -> None:
        self._estimated[skipped] = 0
        self._estimated[np.ix_(skipped, known)] = weights

    def at(self, index: int) -> torch.Tensor | float:
        """In the latent of evaluation `index`."""
        return self._kept_debt(index) + self._settled * float(self._scales[index])

    def in_result(self) -> torch.Tensor | float:
        return self._kept_debt(-1) + self._settled_in_result

    def part_shares(self, start: int, stop: int) -> np.ndarray:
        """How the sampler mixes a velocity's parts between two evaluations. They sum to one."""
        weights = self._response[:, stop, start:stop].sum(1)
        return weights / weights.sum() if abs(weights.sum()) > 1e-6 else np.eye(len(weights))[0]

    def drop_oldest(self, index: int) -> None:
        """Keeps memory flat in the steps.

        The next velocity takes over the oldest one's weights, and their small difference is
        settled. Multistep samplers go on reweighting it for a few steps, so its share of the result
        is kept apart, and exactly.
        """
        oldest, heir, *_ = self.velocities
        now, in_result = self._owed(index)[0] / self._scales[index], self._owed(-1)[0]
        difference = self.velocities.pop(oldest) - self.velocities[heir]
        self._settled += weighted_sum(now, difference)
        self._settled_in_result += weighted_sum(in_result, difference)
        for weights in (self._returned, self._estimated):
            weights[:, heir] += weights[:, oldest]

    def _kept_debt(self, index: int) -> torch.Tensor | float:
        weights = self._owed(index).ravel()
        parts = (part for velocity in self.velocities.values() for part in velocity)
        return weighted_sum(weights, parts) if weights.any() else 0.0

    def _owed(self, index: int) -> np.ndarray:
        """(kept velocities, parts)."""
        kept = list(self.velocities)
        return (self._response[:, index] @ (self._estimated[:, kept] - self._returned[:, kept])).T
