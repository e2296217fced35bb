"""Chooses the real evaluations, and the mixes that stand for the others, with no model.

Every tensor of a fast run is close to a combination of the plain path's, so the run can be
simulated on the path's inner products. Each velocity is estimated by least squares from the start
latent and the real velocities so far. A real one is taken a little off the path, by e, and is
then off by gain * e. The gain differs from direction to direction, so half of the simulated
values get a lower one, half a higher one, and the rest of its spread is noise.
"""

from dataclasses import dataclass

import numpy as np

from ..auto.policy import EvaluationSchedule
from .statistics import PathStatistics, square_root

LASTING_SPREAD = 0.4  # the share of the gain's variance that keeps its sign from step to step
JITTER = 1e-8  # of the start latent's variance: about the rounding of fp32 arithmetic
GOOD_ENOUGH = 3  # times the jitter: an error that small is not worth lowering
SEARCH_WORK = 6e8  # multiplications. It bounds the time, and not by a clock, so plans repeat


@dataclass(frozen=True)
class EvaluationPlan:
    real: tuple[int, ...]
    # After each number of real evaluations from 0: (bands, velocities, known tensors).
    mixes: list[np.ndarray]
    expected_misses: np.ndarray  # of each real velocity's forecast, as a share of its length


class Planner:
    def __init__(
        self, statistics: PathStatistics, schedule: EvaluationSchedule, response: np.ndarray
    ) -> None:
        self._parts, self.evaluations = len(response), len(schedule)
        path = square_root(statistics.covariances())
        self._start, self._velocities = path[:, 0], path[:, 1:]
        self._weights = np.hstack(list(response)) / np.append(schedule.scales, 1)[:, None]
        self._latents = self._weights @ self._velocities  # less the start latent, which is known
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
        """The mean squared error of the result, for a plan from any statistics."""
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
        """With one evaluation, or all from one on, a place earlier or later."""
        moves = np.vstack([np.eye(len(real), dtype=int)[1:], np.tri(len(real), dtype=int).T[1:-1]])
        sets = real + np.vstack([moves, -moves])
        return sets[(np.diff(sets) > 0).all(1) & (sets[:, -1] < self.evaluations)]

    def _relocated(self, real: np.ndarray) -> np.ndarray:
        """With one more where it helps most, and then any one fewer."""
        unused = np.setdiff1d(np.arange(self.evaluations), real)
        _, more = self._best(np.array([np.union1d(real, [index]) for index in unused]))
        return np.array([np.delete(more, place) for place in range(1, len(more))])

    def _best(self, sets: np.ndarray) -> tuple[float, np.ndarray]:
        errors, known = self._simulate(sets)
        self._work += 2 * known.size * known.shape[2]
        return errors.min(), sets[errors.argmin()]

    def _simulate(self, sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each set of real evaluations: the result's error, and the tensors that it knows."""
        known = self._first_known(*sets.shape)
        basis, size = np.zeros_like(known), 0  # of the known tensors, by Gram and Schmidt

        def remainder(vectors: np.ndarray) -> np.ndarray:
            spanned = basis[:, :, :size]
            return vectors - ((spanned @ vectors[..., None]).swapaxes(2, 3) @ spanned)[:, :, 0]

        for stage, indices in enumerate([*sets.T, np.full(len(sets), self.evaluations)]):
            while size < 1 + stage * self._parts:
                new = remainder(remainder(known[:, :, size]))  # once would drift from orthogonal
                basis[:, :, size] = new / np.linalg.norm(new, axis=-1, keepdims=True)
                size += 1
            error = -remainder(self._both_halves(self._latents[:, indices], known.shape[-1]))
            if stage < sets.shape[1]:
                self._evaluate(known, size, indices, error)
        return (error**2).sum((0, 2)), known

    def _first_known(self, sets: int, budget: int) -> np.ndarray:
        """(bands, sets, tensors, coordinates), with only the start latent filled in.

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
