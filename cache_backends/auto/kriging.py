"""Forecasting: estimates a velocity from the start latent and a few known velocities.

The estimate is simple kriging (Matheron, "Principles of geostatistics", 1963): with K the
covariances of the known tensors, and k theirs with the wanted one, the weights are K^-1 k.

The covariances are those of a picture that is a mean m plus Gaussian details of many variances V,
from coarse shapes to fine grain. A detail that starts as the noise s has an exact path:

    latent(t) = (1 - t) * m + s * r(t)      r(t) = sqrt(t^2 + (1 - t)^2 * V)
    velocity(t) = -m + s * (t - (1 - t) * V) / r(t)

What a real model does beyond that is taken as Brownian motion in t. The rules differ in how much of
that they expect. The last two follow any straight line too, or only that, which suits a smooth
model. The rule that has missed least is used.
"""

import numpy as np

from .policy import EvaluationSchedule

VARIANCES = np.exp(np.arange(-4.0, 8.0))[:, None]
SHARES = 0.04 * (VARIANCES / VARIANCES[0]) ** -0.27  # Few details have a large variance.
MEAN_VARIANCE, NOISE_VARIANCE = 20.0, 2e-4
# Each rule weighs the details, a line in t, and Brownian motion. The first is used until a test.
RULES = np.array([(1, 0, 4e-4), (1, 0, 0.1), (1, 0, 400), (1, 1e3, 1e-3), (0, 1e3, 1e-3)])
MEMORY = 0.5  # A rule's earlier misses still count this much at each new one.


class KrigingRules:
    """Tensors are numbered by evaluation. The start latent's number is the one after the last."""

    def __init__(self, schedule: EvaluationSchedule) -> None:
        times = schedule.times
        lengths = np.sqrt(times**2 + (1 - times) ** 2 * VARIANCES)
        details = np.hstack([(times - (1 - times) * VARIANCES) / lengths, lengths[:, :1]])
        # A thumbnail has no shapes so coarse that they are decided before its offset.
        shares = SHARES * np.exp(-VARIANCES * (3 * schedule.offset) ** 2)
        mean = np.append(-np.ones_like(times), 1 - times[0])
        self._paths = np.vstack([shares**0.5 * details, MEAN_VARIANCE**0.5 * mean])
        self._times = np.append(times, np.nan)
        self._log_misses = np.zeros(len(RULES))

    def _all_weights(self, known: list[int], wanted: list[int]) -> np.ndarray:
        """Returns the weights of every rule, as (rules, wanted, known)."""
        count, both = len(known), known + wanted
        t, other = self._times[known, None], self._times[both]
        details = self._paths[:, known].T @ self._paths[:, both]
        # Neither the line nor the motion says anything of the start latent, whose time is NaN.
        kernels = np.nan_to_num([details, 1 + t * other, 100 - np.abs(t - other)])
        covariance = np.tensordot(RULES, kernels, 1)
        system = covariance[..., :count] + NOISE_VARIANCE * np.eye(count)
        return np.linalg.solve(system, covariance[..., count:]).swapaxes(1, 2)

    def weights(self, known: list[int], wanted: list[int]) -> np.ndarray:
        """Returns the weights of the best rule, as (wanted, known)."""
        return self._all_weights(known, wanted)[self._log_misses.argmin()]

    def test(self, known: list[int], newest: int, products: np.ndarray, limit: float) -> float:
        """Scores every rule's forecast of `newest`, and returns the least miss, or holding's.

        `products` are the inner products of each known tensor's difference from the newest, and of
        the newest itself, relative to a squared length. A miss over `limit` is no rule's fault.
        """
        weights = self._all_weights(known, [newest])[:, 0]
        terms = np.column_stack([weights, weights.sum(1) - 1])
        squared = np.einsum("ri,ij,rj->r", terms, products, terms).clip(min=1e-30)
        miss = float(min(squared.min(), abs(products[-2, -2]))) ** 0.5
        if len(known) > 2 and miss <= limit:  # From one velocity, the rules hardly differ.
            self._log_misses = MEMORY * self._log_misses + np.log(squared)
        return miss
