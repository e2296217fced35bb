"""A sampling run's evaluations, and which of them a budget should make real."""

import math
from dataclasses import dataclass

import numpy as np

LEAST_EVALUATIONS = 6
BLEND = 0.5  # the share of the noise removed, as against the steps taken, in the pace
FIRST_GAP = 0.35  # with no slope to go on yet, at most this much of an even share of the noise
LEAST_FIRST_GAP = 3  # in evaluations: closer ones would give a noisy slope
ADAPT = 0.12  # how strongly a larger miss than usual shortens the next gap


@dataclass(frozen=True)
class Course:
    """The evaluations that a sampler will ask for, and what it will do with the answers."""

    sigmas: np.ndarray
    noise_shares: np.ndarray  # each sigma as a flow model's, whatever the model
    # [k, j]: how much of velocity j is in the latent at evaluation k. The last row is the result.
    response: np.ndarray
    restarts: tuple[int, ...] = ()  # evaluations at which the conditioning changes

    def __len__(self) -> int:
        return len(self.sigmas)

    def required(self) -> set[int]:
        """The two ends of each stretch, without which nothing could be interpolated."""
        return {0, len(self) - 1, *self.restarts, *(index - 1 for index in self.restarts)}

    def budget(self, speedup: float) -> int:
        wanted = math.floor(len(self) / speedup + 1e-9)
        return min(len(self), max(wanted, LEAST_EVALUATIONS, len(self.required())))

    def time_axes(self) -> list[np.ndarray]:
        """From 0 to 1: by each sigma's rank, which is the scheduler's even pace, and by noise."""
        rank = np.unique(-self.sigmas.round(6), return_inverse=True)[1].astype(float)
        return [(axis - axis.min()) / (np.ptp(axis) or 1) for axis in (rank, -self.noise_shares)]


class Pacer:
    """Spreads the budget evenly over steps and noise, and draws it to where forecasts miss."""

    def __init__(self, course: Course, budget: int) -> None:
        self._required = sorted(course.required())
        self._left = budget
        steps = np.linspace(0, 1, len(course))
        noise = np.maximum.accumulate(course.time_axes()[1])
        self._places = (1 - BLEND) * steps + BLEND * noise
        self._second = int(np.searchsorted(noise, FIRST_GAP / max(1, budget - 1), "right")) - 1
        # An evaluation that the result hardly depends on, as dpm_2's first of two, is a poor buy.
        weights = np.abs(course.response[-1])
        around = np.maximum(np.roll(weights, 1), np.roll(weights, -1))
        self._is_minor = weights < 0.25 * around
        self._roughness: list[float] = []
        self._last = 0

    def next_after(self, index: int, miss: float | None) -> int:
        """`miss` is the error of the forecast for the real evaluation at `index`."""
        places, self._left = self._places, self._left - 1
        if miss:
            self._roughness.append(math.log(miss / (places[index] - places[self._last]) ** 2))
        self._last = index
        ahead = [required for required in self._required if required > index]
        free = self._left - len(ahead)
        if free <= 0 or not ahead:
            return ahead[0] if ahead else index + 1
        stride = (1 - places[index]) / (free + 1)
        if self._roughness:
            surprise = self._roughness[-1] - np.mean(self._roughness)
            stride *= np.clip(math.exp(-ADAPT * surprise), 0.6, 1.5)
        distances = np.abs(places - (places[index] + stride)) + 0.5 * stride * self._is_minor
        latest = len(places) - self._left  # any later, and some of the budget would go unspent
        if index == 0:
            latest = min(latest, max(LEAST_FIRST_GAP, self._second))
        return min(max(int(distances.argmin()), index + 1), ahead[0], latest)
