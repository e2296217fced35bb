"""What is learned about a model under one schedule. It adds up over runs.

A path is the start latent and then every velocity of a plain run, with all of part 0 before part 1
(`auto/policy.py`). Only the inner products of its tensors are kept.

A fast run evaluates the model at a latent that is off the plain path by e, and the velocity is
then off by d. The gain of the model there is d.e / e.e.
"""

from dataclasses import dataclass, replace

import numpy as np

MEAN_PRIOR = 8  # A band of means has few values, so its detail counts as this many more.
GAIN_WIDTH = 0.12  # The gains are averaged over this share of the run.
UNMEASURED_SPREAD = 4.0  # This is the gain's variance until a fast run has shown it.
LEAST_DEVIATION = 1e-7  # Under this share of the start latent's variance, e is only rounding.
STEEP_TIME = 0.2  # Under this t, gains grow as 1 / t.


@dataclass(frozen=True)
class PathStatistics:
    pictures: int
    values: np.ndarray  # It counts the values of each band that went into the products.
    products: np.ndarray  # They are (bands, path, path) means, summed over pictures.
    # The sums of e.e, d.e and d.d have the shape (3, bands, parts, evaluations). The parts deviate
    # almost alike, and cfg_pp takes their difference, so part 1's d is what it adds to part 0's.
    deviations: np.ndarray
    # For each band, it is the variance of the model's own noise, over that of a velocity's detail.
    roughness: np.ndarray | None = None

    def __add__(self, other: "PathStatistics") -> "PathStatistics":
        return PathStatistics(
            self.pictures + other.pictures,
            self.values + other.values,
            self.products + other.products,
            self.deviations + other.deviations,
            self.roughness if other.roughness is None else other.roughness,
        )

    def noise(self) -> np.ndarray:
        """Returns the variance of the model's own noise, as (bands, evaluations)."""
        energies = self.products[0].diagonal()[1 : 1 + self.deviations.shape[-1]] / self.pictures
        return np.outer(0 * self.values if self.roughness is None else self.roughness, energies)

    def plus_noise(self, sign: int) -> "PathStatistics":
        """Adds the model's own noise to the path, or takes it out. A velocity's parts share it."""
        same = np.kron(np.ones([self.deviations.shape[2]] * 2), np.eye(self.deviations.shape[3]))
        noise = np.tile(self.noise(), self.deviations.shape[2])[..., None] * same
        noise = sign * self.pictures * np.pad(noise, ((0, 0), (1, 0), (1, 0)))
        return replace(self, products=self.products + noise)

    def covariances(self) -> np.ndarray:
        result = self.products / self.pictures
        detail, means = result[::2], result[1::2]
        prior_share = (MEAN_PRIOR / (MEAN_PRIOR + self.values[1::2]))[:, None, None]
        sizes = np.einsum("bii->b", result)[:, None, None] + 1e-30
        means += prior_share * (detail * sizes[1::2] / sizes[::2] - means)
        return result

    def gains(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean and the variance of the gain, each as (bands, parts, evaluations)."""
        places = np.arange(len(times)) / len(times)
        kernel = np.exp(-((np.subtract.outer(places, places) / GAIN_WIDTH) ** 2) / 2)
        size = np.maximum(1, STEEP_TIME / times)  # A late gain must not swamp earlier ones.
        ee, de, dd = self.deviations
        prior = LEAST_DEVIATION * self.products[:, :1, :1] + 1e-30
        weight = ee @ kernel + prior
        mean = (de / size) @ kernel / weight
        square = ((dd / size**2) @ kernel + prior * UNMEASURED_SPREAD) / weight
        return mean * size, (square - mean**2).clip(min=0) * size**2

    def started_at(self, own: np.ndarray, time: float) -> "PathStatistics":
        """Moves the start latent along the path to a later time, by euler's steps."""
        move = np.eye(self.products.shape[1])
        move[0, 1 : len(own)] = np.diff(own.clip(min=time))
        return replace(self, products=move @ self.products @ move.T)

    def at_times(self, own: np.ndarray, wanted: np.ndarray) -> "PathStatistics":
        """Interpolates the statistics to a nearby schedule. Both lists of times must fall."""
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
        products = move @ self.products @ move.T + variances.clip(min=0)[..., None] * np.eye(
            len(move)
        )
        return replace(self, products=products, deviations=self.deviations @ line.clip(0, 1).T)


def square_root(products: np.ndarray) -> np.ndarray:
    """Returns a lower triangle L whose L L' is `products`, which may be singular."""
    values, vectors = np.linalg.eigh(products)
    root = vectors * np.sqrt(values.clip(min=0))[..., None, :]
    return np.linalg.qr(root.swapaxes(-1, -2))[1].swapaxes(-1, -2)
