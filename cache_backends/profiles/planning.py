"""The planner, which chooses the real evaluations and the mixes for the others, with no model.

`statistics.py` holds the inner products of a plain run's path: its start latent s and velocities
v[j]. Their square root gives each of those tensors a short vector of coordinates with the same
inner products. Every latent is a sum of them by the response R (`auto/policy.py`), so a whole fast
run can be simulated on the coordinates, band by band:

1. The known tensors K are s and the real velocities so far. A mix is the least-squares estimate
   of a velocity from them: mix[j] = (K K')^-1 K v[j]. This is the best linear predictor, as in
   Wiener's filter, with the covariances measured on the model itself.
2. The latent of a real evaluation k is then off the plain path by e, which is the remainder of
   sum over j of R[k, j] * v[j] that K does not span.
3. The model therefore answers v[k] + gain * e, which joins K. The gain differs from direction to
   direction. So there are two copies of the coordinates, one with a lower gain and one with a
   higher one. What they leave of the gain's variance is fresh noise at each evaluation.

The remainder in the result is the plan's error. A local search picks the evaluations that leave
the least.
"""

from dataclasses import dataclass

import numpy as np

from ..auto.policy import EvaluationSchedule
from .statistics import PathStatistics, square_root

LASTING_SPREAD = 0.4  # This share of the gain's variance keeps its sign from step to step.
JITTER = 1e-8  # As a share of the start latent's variance, this is about fp32's rounding.
GOOD_ENOUGH = 3  # An error of under this many times the jitter is not worth lowering.
SEARCH_WORK = 6e8  # The search ends by multiplications and not by a clock, so that plans repeat.


@dataclass(frozen=True)
class EvaluationPlan:
    real: tuple[int, ...]
    # mixes[n] holds after n real evaluations, and has the shape (bands, velocities, known tensors).
    mixes: list[np.ndarray]
    expected_misses: np.ndarray  # Each real velocity's forecast should miss by this share of it.


class Planner:
    def __init__(
        self, statistics: PathStatistics, schedule: EvaluationSchedule, response: np.ndarray
    ) -> None:
        self._parts, self.evaluations = len(response), len(schedule)
        path = square_root(statistics.covariances())
        self._start, self._velocities = path[:, 0], path[:, 1:]
        self._weights = np.hstack(list(response)) / np.append(schedule.scales, 1)[:, None]
        self._latents = self._weights @ self._velocities  # The known start latent is left out.
        mean, variance = statistics.gains(schedule.times)
        self._gains = mean[..., None] + np.sqrt(LASTING_SPREAD * variance)[..., None] * [-1, 1]
        self._noise = (1 - LASTING_SPREAD) * variance
        self._jitter = JITTER * (self._start**2).sum(-1) + 1e-30

    def plan(self, budget: int) -> EvaluationPlan:
        real = self._search(budget)
        known = self._simulate(real[None])[1][:, 0]
        velocities = self._both_halves(self._velocities, known.shape[-1])
        products, cross = known @ known.swapaxes(1, 2), known @ velocities.swapaxes(1, 2)
        sizes = range(1, known.shape[1] + 1, self._parts)
        mixes = [np.linalg.solve(products[:, :n, :n], cross[:, :n]).swapaxes(1, 2) for n in sizes]
        misses = []
        for index, mix, size in zip(real, mixes, sizes, strict=False):
            error = mix[:, index, None] @ known[:, :size] - known[:, size, None]
            misses.append(np.linalg.norm(error) / (np.linalg.norm(known[:, size]) + 1e-30))
        return EvaluationPlan(tuple(real.tolist()), mixes, np.array(misses))

    def error_of(self, plan: EvaluationPlan) -> float:
        """Returns the result's mean squared error under a plan, which may be another planner's."""
        known = self._first_known(1, len(plan.real))
        for stage, index in enumerate([*plan.real, self.evaluations]):
            size = 1 + stage * self._parts
            mix = (self._weights[index] @ plan.mixes[stage])[:, None, None]
            target = self._both_halves(self._latents[:, [index]], known.shape[-1])
            error = (mix @ known[:, :, :size])[:, :, 0] - target
            if index < self.evaluations:
                self._evaluate(known, size, np.array([index]), error)
        return float((error**2).sum())

    def _search(self, budget: int) -> np.ndarray:
        """Descends from the best of a few smooth spacings, until no move helps."""
        places, slack = np.arange(budget), self.evaluations - budget
        shares = (places / max(1, budget - end) for end in (0, 0.5, 1))
        spacings = [share**power for share in shares for power in (0.5, 0.7, 1, 1.4)]
        self._work = 0.0
        least, best = self._best(places + np.round(slack * np.array(spacings)).astype(int))
        while self._work < SEARCH_WORK and slack and least > GOOD_ENOUGH * self._jitter.sum():
            for neighbours in (self._shifted, self._relocated):
                error, found = self._best(neighbours(best))
                if error < least * (1 - 1e-3):
                    least, best = error, found
                    break
            else:
                break
        return best

    def _shifted(self, real: np.ndarray) -> np.ndarray:
        """Returns the sets made by moving one evaluation, or all from one on, by one place."""
        moves = np.vstack([np.eye(len(real), dtype=int)[1:], np.tri(len(real), dtype=int).T[1:-1]])
        sets = real + np.vstack([moves, -moves])
        return sets[(np.diff(sets) > 0).all(1) & (sets[:, -1] < self.evaluations)]

    def _relocated(self, real: np.ndarray) -> np.ndarray:
        """Returns the sets made by adding the most useful evaluation, and then removing any one."""
        unused = np.setdiff1d(np.arange(self.evaluations), real)
        _, more = self._best(np.array([np.union1d(real, [index]) for index in unused]))
        return np.array([np.delete(more, place) for place in range(1, len(more))])

    def _best(self, sets: np.ndarray) -> tuple[float, np.ndarray]:
        errors, known = self._simulate(sets)
        self._work += 2 * known.size * known.shape[2]
        return errors.min(), sets[errors.argmin()]

    def _simulate(self, sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns, for each set of real evaluations, the result's error and the known tensors."""
        known = self._first_known(*sets.shape)
        basis, size = np.zeros_like(known), 0  # Gram and Schmidt's method fills it from K.

        def remainder(vectors: np.ndarray) -> np.ndarray:
            spanned = basis[:, :, :size]
            return vectors - ((spanned @ vectors[..., None]).swapaxes(2, 3) @ spanned)[:, :, 0]

        for stage, indices in enumerate([*sets.T, np.full(len(sets), self.evaluations)]):
            while size < 1 + stage * self._parts:
                new = remainder(remainder(known[:, :, size]))  # One pass would lose accuracy.
                basis[:, :, size] = new / np.linalg.norm(new, axis=-1, keepdims=True)
                size += 1
            error = -remainder(self._both_halves(self._latents[:, indices], known.shape[-1]))
            if stage < sets.shape[1]:
                self._evaluate(known, size, indices, error)
        return (error**2).sum((0, 2)), known

    def _first_known(self, sets: int, budget: int) -> np.ndarray:
        """Returns K as (bands, sets, tensors, coordinates), with only the start latent filled in.

        The coordinates are the path's in each half, and then one for each tensor's own noise.
        """
        tensors = 1 + budget * self._parts
        known = np.zeros((len(self._start), sets, tensors, 2 * self._start.shape[1] + tensors))
        known[:, :, 0] = self._both_halves(self._start[:, None], known.shape[-1])
        known[:, :, 0, -1] = np.sqrt(self._jitter)[:, None]
        return known

    def _evaluate(
        self, known: np.ndarray, size: int, indices: np.ndarray, error: np.ndarray
    ) -> None:
        """Fills in the velocity that the model gives at a latent that is off by `error`."""
        half, deviation = self._start.shape[1], np.zeros_like(error)
        for part in range(self._parts):
            gains = self._gains[:, part, indices]
            deviation[..., :half] += gains[..., :1] * error[..., :half]
            deviation[..., half : 2 * half] += gains[..., 1:] * error[..., half : 2 * half]
            deviation[..., 2 * half :] += gains.mean(-1, keepdims=True) * error[..., 2 * half :]
            noise = self._noise[:, part, indices] * (error**2).sum(-1)
            deviation[..., -1 - size - part] = np.sqrt(noise + self._jitter[:, None])
            velocity = self._velocities[:, part * self.evaluations + indices]
            known[:, :, size + part] = self._both_halves(velocity, known.shape[-1]) + deviation

    @staticmethod
    def _both_halves(vectors: np.ndarray, coordinates: int) -> np.ndarray:
        no_noise = np.zeros((*vectors.shape[:-1], coordinates - 2 * vectors.shape[-1]))
        return np.concatenate([vectors * 0.5**0.5, vectors * 0.5**0.5, no_noise], axis=-1)
