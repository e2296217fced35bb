"""Estimates between and beyond a few known tensors, by whichever rule has predicted best so far.

Each rule is ordinary kriging under one kernel, so it gives weights that sum to one. They range from
holding the last value to near-cubic fits, with and without noise. A rule's error follows from inner
products of the known tensors, so trying them all costs no tensor arithmetic.
"""

from itertools import product

import numpy as np

MEMORY = 0.6  # how much a rule's earlier misses still count at each new one
LENGTHS = (0.3, 1.0, 3.0)  # of the kernels, on a time axis from 0 to 1
SMALL_CHANGE = 0.3
NOISES = (1e-9, 1e-4, 1e-2, 0.3)


def _rough(distance: np.ndarray) -> np.ndarray:
    """Brownian: holds the last value, and joins known points by straight lines."""
    return -distance


def _smooth(distance: np.ndarray) -> np.ndarray:
    """Matern 5/2."""
    scaled = 5**0.5 * distance
    return (1 + scaled + scaled**2 / 3) * np.exp(-scaled)


class Rules:
    def __init__(self, axes: list[np.ndarray]) -> None:
        """`axes` are ways of measuring time: each gives every evaluation's place from 0 to 1."""
        rough = list(product(axes, [_rough], [1.0], NOISES))
        rules = [*rough, *product(axes, [_smooth], LENGTHS, NOISES)]
        self._times = np.array([axis / length for axis, _, length, _ in rules])
        self._is_smooth = np.array([kernel is _smooth for _, kernel, _, _ in rules])[:, None, None]
        self._noises = np.array([noise for *_, noise in rules])[:, None, None]
        self._misses = np.zeros(len(rules))
        self._straight_line = len(rough) + LENGTHS.index(1.0) * len(NOISES)

    def _all_weights(self, known: list[int], wanted: list[int], rules: slice) -> np.ndarray:
        """(rules, wanted, known)."""
        times, count = self._times[rules], len(known)
        distance = np.abs(times[:, known, None] - times[:, None, known + wanted])
        covariance = np.where(self._is_smooth[rules], _smooth(distance), _rough(distance))
        system = np.ones((len(times), count + 1, count + 1))
        system[:, :count, :count] = covariance[..., :count] + self._noises[rules] * np.eye(count)
        system[:, count, count] = 0
        targets = np.ones((len(times), count + 1, len(wanted)))
        targets[:, :count] = covariance[..., count:]
        return np.linalg.solve(system, targets)[:, :count].swapaxes(1, 2)

    def weights(self, known: list[int], wanted: list[int]) -> np.ndarray:
        """(wanted, known), by the best rule."""
        best = int(self._misses.argmin())
        return self._all_weights(known, wanted, slice(best, best + 1))[0]

    def test(self, known: list[int], newest: int, products: np.ndarray) -> float:
        """Scores every rule's forecast of `newest`, and returns the squared miss of the one in use.

        `products` are the inner products of each known tensor's difference from the newest,
        relative to the newest's squared length.
        """
        weights = self._all_weights(known, [newest], slice(None))[:, 0]
        misses = np.einsum("ri,ij,rj->r", weights, products, weights).clip(min=1e-30)
        in_use = float(misses[self._misses.argmin()])
        self._misses = MEMORY * self._misses + np.log(misses)
        if len(known) == 1:
            # From one point every rule holds, so they tie. A slope is trusted untested only
            # where little has changed.
            self._misses[self._straight_line if in_use < SMALL_CHANGE**2 else 0] -= 1e-3
        return in_use
