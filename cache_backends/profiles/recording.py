"""Step policies that watch a plain run, and then fast runs of the same picture."""

import hashlib
import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..auto.debt import weighted_sum
from ..auto.own_sigmas import lagrange
from ..auto.policy import EvaluationSchedule, Request, StepPolicy
from ..decision import Decision, Reason
from .bands import Bands
from .statistics import PathStatistics

# A latent that moves by this share is rounded anew in bf16, and a smooth model barely notices.
NUDGE = 1e-4


@dataclass(frozen=True)
class EvaluationSample:
    """A few values of each band of one evaluation, kept on the CPU."""

    latent: list[torch.Tensor]
    velocity: list[torch.Tensor]  # Each has the shape (parts, values).

    @classmethod
    def of(
        cls, of_bands: Bands, sigma: float, scale: float, x: torch.Tensor, answer: torch.Tensor
    ) -> "EvaluationSample":
        bands = of_bands.sample([x / scale, *(x - scale * answer) / sigma])
        return cls([band[0] for band in bands], [band[1:] for band in bands])


class PathRecorder:
    """Computes every evaluation, and changes none."""

    def __init__(self, schedule: EvaluationSchedule, bands: Bands) -> None:
        self.schedule, self.bands = schedule, bands
        self.samples: list[EvaluationSample] = []
        self.changes: list[int] = []  # At these, cfg, the conditioning or a patch changed.

    def predict(self, x: torch.Tensor, request: Request) -> tuple[torch.Tensor, Decision]:
        index, given = len(self.samples), x.clone()  # Another node may write to its input.
        answer = request.compute(x)
        if request.has_changed:
            self.changes.append(index)
        sigma, scale = float(self.schedule.sigmas[index]), float(self.schedule.scales[index])
        self.samples.append(EvaluationSample.of(self.bands, sigma, scale, given, answer))
        return answer, Decision(Reason.NO_CACHE)

    def sample_at(self, index: int, time: float) -> EvaluationSample:
        """Returns an evaluation's sample or, at a time just before it, an interpolated one."""
        if math.isclose(time, self.schedule.times[index], rel_tol=1e-6):
            return self.samples[index]
        near = slice(max(0, index - 2), index + 2)
        weights, samples = lagrange(self.schedule.times[near], time), self.samples[near]
        latent, velocity = (
            [weighted_sum(weights, band) for band in zip(*tensors, strict=True)]
            for tensors in ([s.latent for s in samples], [s.velocity for s in samples])
        )
        return EvaluationSample(latent, velocity)

    def no_deviations(self) -> np.ndarray:
        return np.zeros((3, len(self.bands), len(self.samples[0].velocity[0]), len(self.samples)))

    def statistics(self, pictures: int) -> PathStatistics:
        paths = []
        for band, start in enumerate(self.samples[0].latent):
            velocities = torch.stack([sample.velocity[band] for sample in self.samples], dim=1)
            paths.append(torch.cat([start[None], velocities.flatten(0, 1)]).double())
        products = np.stack([(path @ path.T).numpy() / path.shape[1] for path in paths])
        values = np.array([path.shape[1] for path in paths])
        return PathStatistics(pictures, values, pictures * products, self.no_deviations())

    def result_hash(self) -> str:
        """Tells this picture from any other. Nothing of it can be had back."""
        return (
            hashlib.sha256(self.samples[-1].latent[0].numpy().tobytes()).hexdigest()[:16]
            if self.samples
            else ""
        )

    def energy(self, index: int) -> float:
        """Returns the mean square of a velocity's detail, which the roughness is a share of."""
        return float(self.samples[index].velocity[0][0].square().mean())


class TooCostly(Exception):
    """A fast run has asked for more evaluations than it was allowed."""


class DeviationRecorder:
    """Wraps a fast run's policy, and records how far its real evaluations are off the path.

    If the model's `roughness` is not known, the first evaluation measures it. Its latent is nudged,
    so that the velocity differs from the plain run's by two draws of the model's own noise.
    """

    def __init__(
        self, policy: StepPolicy, plain: PathRecorder, roughness: np.ndarray | None, most: float
    ) -> None:
        self.count, self._most = 0, most
        self._policy, self._plain, self._index = policy, plain, 0
        self.deviations, self.roughness = plain.no_deviations(), roughness

    def predict(self, x: torch.Tensor, request: Request) -> tuple[torch.Tensor, Decision]:
        self._index += 1
        index, schedule = self._index - 1, self._plain.schedule
        sigma, scale = float(schedule.sigmas[index]), float(schedule.scales[index])
        return self._policy.predict(x, _Watched(request, self, index, sigma, scale))

    def computed(self, watched: "_Watched", x: torch.Tensor) -> torch.Tensor:
        plain, index = self._plain, watched.index
        if self.count >= self._most:
            raise TooCostly
        self.count += 1
        x = x * (1 + NUDGE) if self.roughness is None else x
        answer = watched.request.compute(x.clone())
        own = EvaluationSample.of(plain.bands, watched.sigma, watched.scale, x, answer)
        wanted = plain.sample_at(index, watched.sigma / watched.scale)
        for band in range(len(plain.bands)):
            d = (own.velocity[band] - wanted.velocity[band]).double()
            d[1:] -= d[0]
            e = (own.latent[band] - wanted.latent[band]).double().expand_as(d)
            self.deviations[:, band, :, index] = torch.stack([e * e, d * e, d * d]).mean(-1).numpy()
        ee, de, dd = self.deviations[..., 0, index]
        explained = de**2 / (ee + 1e-30)
        if self.roughness is None:
            self.roughness = (dd - explained).clip(min=0) / (2 * plain.energy(index) + 1e-30)
        dd[:] = np.maximum(dd - 2 * self.roughness * plain.energy(index), explained)
        if index == 0:  # A nudge says nothing of how the model answers a real error.
            self.deviations[..., 0] = 0
        return answer


@dataclass
class _Watched:
    """A request whose answers a `DeviationRecorder` sees."""

    request: Request
    recorder: DeviationRecorder
    index: int
    sigma: float
    scale: float

    @property
    def has_changed(self) -> bool:
        return self.request.has_changed

    def at(self, sigma: float, scale: float) -> Request:
        return replace(self, request=self.request.at(sigma, scale), sigma=sigma, scale=scale)

    def compute(self, x: torch.Tensor) -> torch.Tensor:
        return self.recorder.computed(self, x)

    def skip(self, x: torch.Tensor, forecast: torch.Tensor) -> None:
        self.request.skip(x, forecast)
