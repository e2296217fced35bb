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
the least. With few steps it may also pick sigmas between the sampler's (`own_sigmas.py`).

A rough model, as one in bf16 or fp8 is, adds fresh noise to every answer. The plain run's noise
cannot be had again, so it is taken out of the path, and each real velocity gets noise of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..auto.placement import placed
from ..auto.policy import EvaluationSchedule
from .own_sigmas import can_refine, refined
from .statistics import PathStatistics, square_root

LASTING_SPREAD = 0.4  # This share of the gain's variance keeps its sign from step to step.
JITTER = 1e-8  # As a share of the start latent's variance, this is about fp32's rounding.
GOOD_ENOUGH = 3  # An error of under this many times the jitter is not worth lowering.
SEARCH_WORK = 6e8  # The search ends by multiplications and not by a clock, so that plans repeat.
# The simulation underrates early errors in a large picture, so a search must halve the error.
LEAST_LEAD = 2.0
MOST_TO_REFINE, DIVISIONS = 12, 3  # Up to this many evaluations, each step has this many sigmas.


@dataclass(frozen=True)
class EvaluationPlan:
    real: tuple[float, ...]  # They are positions, with the sampler's own at the whole numbers.
    positions: np.ndarray  # The mixes estimate the velocities at these.
    # mixes[n] holds after n real evaluations, and has the shape (bands, velocities, known tensors).
    mixes: list[np.ndarray]
    expected_misses: np.ndarray  # Each real velocity's forecast should miss by this share of it.

    @property
    def halfway(self) -> int:
        """After this many real evaluations, their misses tell a hard picture from an easy one."""
        return len(self.real) // 2 + 1

    def on(self, positions: np.ndarray) -> "EvaluationPlan":
        """Returns the plan with only the mixes for these of its positions."""
        rows = np.resize(np.isin(self.positions, positions), self.mixes[0].shape[1])
        return replace(self, positions=positions, mixes=[mix[:, rows] for mix in self.mixes])


class Planner:
    def __init__(
        self,
        statistics: PathStatistics,
        schedule: EvaluationSchedule,
        response: np.ndarray,
        changes: tuple[int, ...] = (),
    ) -> None:
        """At `changes` and at restarts the model is asked something new, so those are real."""
        self._own, self.evaluations, smooth = schedule, len(schedule), statistics.plus_noise(-1)
        self._required = np.array(sorted({0, *changes, *schedule.restarts}))
        is_fine = not changes and len(schedule) <= MOST_TO_REFINE and can_refine(schedule)
        extra = np.arange(DIVISIONS * (len(schedule) - 1)) / DIVISIONS if is_fine else np.zeros(0)
        fine = refined(schedule, response, extra.tolist())
        statistics = smooth.at_times(schedule.times, fine.schedule.times) if is_fine else smooth
        schedule, response, self._positions = fine.schedule, fine.response, fine.positions
        self._parts, self._count, self._roughness = len(response), len(schedule), statistics.noise()
        path = square_root(statistics.covariances())
        self._start, self._velocities = path[:, 0], path[:, 1:]
        self._weights = np.hstack(list(response)) / np.append(schedule.scales, 1)[:, None]
        self._latents = self._weights @ self._velocities  # The known start latent is left out.
        mean, variance = statistics.gains(schedule.times)
        self._gains = mean[..., None] + np.sqrt(LASTING_SPREAD * variance)[..., None] * [-1, 1]
        self._noise = (1 - LASTING_SPREAD) * variance
        self._jitter = JITTER * (self._start**2).sum(-1) + 1e-30

    def searched(self, budget: int) -> tuple[float, ...]:
        """Returns the positions that leave the least error in the simulation."""
        return tuple(self._positions[self._search(max(budget, len(self._required)))].tolist())

    def chosen(self, budget: int) -> tuple[float, ...]:
        """Returns the default policy's positions, unless the search finds clearly better ones."""
        found, usual = self.searched(budget), tuple(map(float, placed(self._own, budget)))
        if len(usual) != len(found) or not set(self._positions[self._required]) <= set(usual):
            return found
        errors, _ = self._simulate(np.searchsorted(self._positions, [found, usual]))
        return found if LEAST_LEAD * errors[0] < errors[1] else usual

    def plan(self, real: Sequence[float]) -> EvaluationPlan:
        return self._plan_of(np.searchsorted(self._positions, real))

    def with_more(self, plan: EvaluationPlan) -> EvaluationPlan | None:
        """Returns the plan with a quarter more evaluations after its first half, if any fit."""
        real, self._work = np.searchsorted(self._positions, plan.real), 0.0
        start = real[plan.halfway - 1]
        for _ in range(max(1, len(real) // 4)):
            taken = np.ceil(self._positions[real])
            free = [
                i
                for i, at in enumerate(self._positions)
                if i > start and at % 1 == 0 and at not in taken
            ]
            if free:
                _, real = self._best(np.array([np.union1d(real, [index]) for index in free]))
        return self._plan_of(real) if len(plan.real) < len(real) < self.evaluations else None

    def _plan_of(self, real: np.ndarray) -> EvaluationPlan:
        known = self._simulate(real[None])[1][:, 0]
        velocities = self._both_halves(self._velocities, known.shape[-1])
        products, cross = known @ known.swapaxes(1, 2), known @ velocities.swapaxes(1, 2)
        sizes = range(1, known.shape[1] + 1, self._parts)
        mixes = [np.linalg.solve(products[:, :n, :n], cross[:, :n]).swapaxes(1, 2) for n in sizes]
        misses = []
        for index, mix, size in zip(real, mixes, sizes, strict=False):
            error = mix[:, index, None] @ known[:, :size] - known[:, size, None]
            misses.append(np.linalg.norm(error) / (np.linalg.norm(known[:, size]) + 1e-30))
        return EvaluationPlan(
            tuple(self._positions[real].tolist()), self._positions, mixes, np.array(misses)
        )

    def error_of(self, plan: EvaluationPlan) -> float:
        """Returns the result's mean squared error under a plan, which may be another planner's."""
        known = self._first_known(1, len(plan.real))
        for stage, index in enumerate([*np.searchsorted(self._positions, plan.real), self._count]):
            size = 1 + stage * self._parts
            mix = (self._weights[index] @ plan.mixes[stage])[:, None, None]
            target = self._both_halves(self._latents[:, [index]], known.shape[-1])
            error = (mix @ known[:, :, :size])[:, :, 0] - target
            if index < self._count:
                self._evaluate(known, size, np.array([index]), error)
        return float((error**2).sum())

    def _search(self, budget: int) -> np.ndarray:
        """Descends from the best of a few smooth spacings, until no move helps."""
        places, slack = np.arange(budget), self.evaluations - budget
        shares = (places / max(1, budget - end) for end in (0, 0.5, 1))
        spacings = [share**power for share in shares for power in (0.5, 0.7, 1, 1.4)]
        self._work = 0.0
        starts = places + np.round(slack * np.array(spacings))
        starts = np.array([self._with_required(start) for start in starts])
        least, best = self._best(np.searchsorted(self._positions, starts))
        while self._work < SEARCH_WORK and slack and least > GOOD_ENOUGH * self._jitter.sum():
            for neighbours in (self._shifted, self._relocated):
                error, found = self._best(neighbours(best))
                if error < least * (1 - 1e-3):
                    least, best = error, found
                    break
            else:
                break
        return best

    def _with_required(self, real: np.ndarray) -> np.ndarray:
        """Returns the set with each required evaluation in the place of the nearest other one."""
        others = np.setdiff1d(real, self._required)
        for index in np.setdiff1d(self._required, real):
            others = np.delete(others, np.abs(others - index).argmin())
        return np.union1d(others, self._required)

    def _shifted(self, real: np.ndarray) -> np.ndarray:
        """Returns the sets made by moving one evaluation, or all from one on, by one place."""
        moves = np.vstack([np.eye(len(real), dtype=int)[1:], np.tri(len(real), dtype=int).T[1:-1]])
        sets = real + np.vstack([moves, -moves])
        return sets[(np.diff(sets) > 0).all(1) & (sets[:, -1] < self._count)]

    def _relocated(self, real: np.ndarray) -> np.ndarray:
        """Returns the sets made by adding the most useful evaluation, and then removing any one."""
        unused = np.setdiff1d(np.arange(self._count), real)
        _, more = self._best(np.array([np.union1d(real, [index]) for index in unused]))
        return np.array([np.delete(more, place) for place in range(1, len(more))])

    def _best(self, sets: np.ndarray) -> tuple[float, np.ndarray]:
        errors, known = self._simulate(sets)
        self._work += 2 * known.size * known.shape[2]
        # One of the sampler's evaluations has room for only one of ours.
        errors[(np.diff(np.ceil(self._positions[sets])) == 0).any(1)] = np.inf
        errors[np.isin(sets, self._required).sum(1) < len(self._required)] = np.inf
        return errors.min(), sets[errors.argmin()]

    def _simulate(self, sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns, for each set of real evaluations, the result's error and the known tensors."""
        known = self._first_known(*sets.shape)
        basis, size = np.zeros_like(known), 0  # Gram and Schmidt's method fills it from K.

        def remainder(vectors: np.ndarray) -> np.ndarray:
            spanned = basis[:, :, :size]
            return vectors - ((spanned @ vectors[..., None]).swapaxes(2, 3) @ spanned)[:, :, 0]

        for stage, indices in enumerate([*sets.T, np.full(len(sets), self._count)]):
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
            noise += self._roughness[:, indices] * (part == 0) + self._jitter[:, None]
            deviation[..., -1 - size - part] = np.sqrt(noise)
            velocity = self._velocities[:, part * self._count + indices]
            known[:, :, size + part] = self._both_halves(velocity, known.shape[-1]) + deviation

    @staticmethod
    def _both_halves(vectors: np.ndarray, coordinates: int) -> np.ndarray:
        no_noise = np.zeros((*vectors.shape[:-1], coordinates - 2 * vectors.shape[-1]))
        return np.concatenate([vectors * 0.5**0.5, vectors * 0.5**0.5, no_noise], axis=-1)
