"""What is learned about a model under one schedule. It adds up over runs.

A path is the start latent and then every velocity of a plain run. Under cfg_pp a velocity has two
parts, and all the first parts come before the second ones.
"""

from dataclasses import dataclass

import numpy as np

MEAN_PRIOR = 8  # a band of means has few values, so its detail counts as this many more
GAIN_WIDTH = 0.12  # of the run, over which the gains are averaged
UNMEASURED_SPREAD = 4.0  # the variance of the gain, before any fast run has shown it
LEAST_DEVIATION = 1e-7  # of the start latent's variance. Under it, d / e is only rounding
STEEP_TIME = 0.2  # under it, gains grow as 1 / t


@dataclass(frozen=True)
class PathStatistics:
    pictures: int
    values: np.ndarray  # (bands,): how many went into the products
    products: np.ndarray  # (bands, path, path): mean inner products, summed over pictures
    # From fast runs, whose latent is off the path by e and whose velocity is then off by d:
    # (3, bands, parts, evaluations), the sums of e.e, d.e and d.d. Two parts deviate almost alike,
    # and cfg_pp takes their difference, so the second one's d is what it adds to the first's.
    deviations: np.ndarray

    def __add__(self, other: "PathStatistics") -> "PathStatistics":
        return PathStatistics(
            self.pictures + other.pictures,
            self.values + other.values,
            self.products + other.products,
            self.deviations + other.deviations,
        )

    def covariances(self) -> np.ndarray:
        result = self.products / self.pictures
        detail, means = result[::2], result[1::2]
        prior_share = (MEAN_PRIOR / (MEAN_PRIOR + self.values[1::2]))[:, None, None]
        sizes = np.einsum("bii->b", result)[:, None, None] + 1e-30
        means += prior_share * (detail * sizes[1::2] / sizes[::2] - means)
        return result

    def gains(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance of d / e, each as (bands, parts, evaluations)."""
        places = np.arange(len(times)) / len(times)
        kernel = np.exp(-((np.subtract.outer(places, places) / GAIN_WIDTH) ** 2) / 2)
        size = np.maximum(1, STEEP_TIME / times)  # so that a late gain does not swamp earlier ones
        ee, de, dd = self.deviations
        prior = LEAST_DEVIATION * self.products[:, :1, :1] + 1e-30
        weight = ee @ kernel + prior
        mean = (de / size) @ kernel / weight
        square = ((dd / size**2) @ kernel + prior * UNMEASURED_SPREAD) / weight
        return mean * size, (square - mean**2).clip(min=0) * size**2

    def at_times(self, own: np.ndarray, wanted: np.ndarray) -> "PathStatistics":
        """As they would be under a nearby schedule. Both fall from each evaluation to the next."""
        from scipy.interpolate import make_interp_spline

        def weights(degree: int) -> np.ndarray:
            spline = make_interp_spline(-own, np.eye(len(own)), k=min(degree, len(own) - 1))
            return np.asarray(spline(-wanted))

        def on_path(matrix: np.ndarray, start: float) -> np.ndarray:
            result = np.pad(np.kron(np.eye(self.deviations.shape[2]), matrix), (1, 0))
            result[0, 0] = start
            return result

        line, is_inside = weights(1), (wanted >= own[-1]) & (wanted <= own[0])
        curve = np.where(is_inside[:, None], weights(3), line)
        # An interpolated velocity is as uncertain as two ways of interpolating it differ.
        move, doubt = on_path(curve, 1), on_path(curve - weights(2), 0)
        variances = np.einsum("ij,bjk,ik->bi", doubt, self.products, doubt)
        products = move @ self.products @ move.T + variances[..., None] * np.eye(len(move))
        return PathStatistics(
            self.pictures, self.values, products, self.deviations @ line.clip(0, 1).T
        )


def square_root(products: np.ndarray) -> np.ndarray:
    """Lower triangular. Unlike Cholesky's method, this takes singular matrices."""
    values, vectors = np.linalg.eigh(products)
    root = vectors * np.sqrt(values.clip(min=0))[..., None, :]
    return np.linalg.qr(root.swapaxes(-1, -2))[1].swapaxes(-1, -2)
