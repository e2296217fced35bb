"""Forecasting: estimates a velocity from a few known ones, by the rule that has done best so far.

Each rule is ordinary kriging (Matheron, "Principles of geostatistics", 1963) under one kernel k.
The estimate at place p is the sum of w[i] * v[i] over the known velocities, where w solves

    sum over j of k(i, j) * w[j] + constant = k(i, p) for each i,      sum of w = 1.

The rules range from smooth fits to holding the last value. Since the weights sum to one, a rule's
squared miss of v is w' G w, with G the inner products of the differences v[i] - v. So trying all
the rules costs no more tensor arithmetic than trying one.
"""

import numpy as np

ROUGHNESSES = (0.01, 0.1, 10.0)  # The first is used until one has been tested.
JITTER = 1e-10  # It keeps the system solvable where two evaluations share a sigma.
MEMORY = 0.6  # A rule's earlier misses still count this much at each new one.
LARGEST_GAIN = 3.0  # It bounds the sum of a rule's absolute weights, which magnifies errors.


def _matern(distance: np.ndarray) -> np.ndarray:
    scaled = 5**0.5 * distance
    return (1 + scaled + scaled**2 / 3) * np.exp(-scaled)


class KrigingRules:
    """A kernel sums a smooth Matern 5/2, rough Brownian motion, and a trend in sigma.

    An eps model's error in the denoised latent is such a trend.
    """

    def __init__(self, places: np.ndarray, sigmas: np.ndarray) -> None:
        """`places` lie within 0 to 1."""
        self._axes = np.stack([places, sigmas / sigmas.max()])
        # The last rule follows a straight line in sigma.
        rules = [*((1.0, roughness) for roughness in ROUGHNESSES), (0.0, 1e-5)]
        self._smoothness, self._roughness = np.array(rules).T[..., None, None]
        self._log_misses = np.zeros(len(rules))

    def _all_weights(self, known: list[int], wanted: list[int]) -> np.ndarray:
        """Returns the weights of every rule, as (rules, wanted, known)."""
        count = len(known)
        by_place, by_sigma = np.abs(
            self._axes[:, known, None] - self._axes[:, None, known + wanted]
        )
        covariance = self._smoothness * _matern(by_place) - self._roughness * by_place - by_sigma**2
        system = np.ones((len(covariance), count + 1, count + 1))
        system[:, :count, :count] = covariance[..., :count] + JITTER * np.eye(count)
        system[:, count, count] = 0
        targets = np.ones((len(covariance), count + 1, len(wanted)))
        targets[:, :count] = covariance[..., count:]
        return np.linalg.solve(system, targets)[:, :count].swapaxes(1, 2)

    def _best(self, weights: np.ndarray) -> int:
        # The roughest rules hold the last value, with a gain of 1, so one is always allowed.
        allowed = np.abs(weights).sum(-1).max(-1) <= LARGEST_GAIN
        return int(np.where(allowed, self._log_misses, np.inf).argmin())

    def weights(self, known: list[int], wanted: list[int]) -> np.ndarray:
        """Returns the weights of the best rule, as (wanted, known)."""
        weights = self._all_weights(known, wanted)
        return weights[self._best(weights)]

    def test(self, known: list[int], newest: int, products: np.ndarray, limit: float) -> float:
        """Scores every rule's forecast of `newest`, and returns the miss of the one in use.

        `products` are the inner products of each known tensor's difference from the newest,
        relative to a squared length. A miss over `limit` is no rule's fault.
        """
        weights = self._all_weights(known, [newest])
        squared = np.einsum("rwi,ij,rwj->r", weights, products, weights).clip(min=1e-30)
        miss = float(squared[self._best(weights)]) ** 0.5
        if len(known) > 1 and miss <= limit:  # From one point, all the rules agree.
            self._log_misses = MEMORY * self._log_misses + np.log(squared)
        return miss
