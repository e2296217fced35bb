"""Records the real evaluations of several runs of one picture, and makes statistics of them."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ..auto.debt import weighted_sum
from ..auto.policy import EvaluationSchedule, Request, StepPolicy
from ..decision import Decision, Reason
from .bands import Bands
from .own_sigmas import lagrange
from .policy import ProfilePolicy
from .statistics import PathStatistics

# A latent that moves by this share is rounded anew in bf16, and a smooth model barely notices.
NUDGE = 1e-4


@dataclass(frozen=True)
class EvaluationSample:
    """A few values of each band of one real evaluation, kept on the CPU."""

    index: int  # The sampler was at this evaluation.
    time: float
    latent: list[torch.Tensor]
    velocity: list[torch.Tensor]  # Each has the shape (parts, values).


class TooCostly(Exception):
    """A run has asked for more evaluations than it was allowed."""


class Recorder:
    """Wraps a policy, and changes none of its answers. With no policy, every evaluation is real."""

    def __init__(
        self, policy: StepPolicy | None, schedule: EvaluationSchedule, bands: Bands
    ) -> None:
        self.samples: list[EvaluationSample] = []
        self.changes: list[int] = []  # At these, cfg, the conditioning or a patch changed.
        self.most = np.inf  # It raises `TooCostly` rather than compute more.
        # With its first latent nudged, a run differs there by two draws of the model's own noise.
        self.nudges = False
        self.schedule, self.bands, self.asked, self._policy = schedule, bands, 0, policy
        # Another policy errs in other directions, whose gains would mislead the planner.
        self.shows_gains = isinstance(policy, ProfilePolicy)

    def predict(self, x: torch.Tensor, request: Request) -> tuple[torch.Tensor, Decision]:
        index, self.asked = self.asked, self.asked + 1
        sigma, scale = float(self.schedule.sigmas[index]), float(self.schedule.scales[index])
        watched = _Watched(request, self, index, sigma, scale)
        if self._policy is None:
            answer = watched.compute(x), Decision(Reason.NO_CACHE)
        else:
            answer = self._policy.predict(x, watched)
        if request.has_changed:
            self.changes.append(index)
        return answer

    def computed(self, watched: "_Watched", x: torch.Tensor) -> torch.Tensor:
        if len(self.samples) >= self.most:
            raise TooCostly
        x = x * (1 + NUDGE) if self.nudges and not self.samples else x
        given = x / watched.scale  # Another node may write to its input.
        answer, time = watched.request.compute(x), watched.sigma / watched.scale
        bands = self.bands.sample([given, *(given - answer) / time])
        latent, velocity = [band[0] for band in bands], [band[1:] for band in bands]
        self.samples.append(EvaluationSample(watched.index, time, latent, velocity))
        return answer

    def forget_policy(self) -> None:
        self._policy = None

    def statistics(
        self, trials: list["Recorder"], pictures: int, roughness: np.ndarray | None
    ) -> PathStatistics:
        """Takes this run, which must be the plain one, as the path."""
        paths = []
        for band, start in enumerate(self.samples[0].latent):
            velocities = torch.stack([sample.velocity[band] for sample in self.samples], dim=1)
            paths.append(torch.cat([start[None], velocities.flatten(0, 1)]).double())
        products = np.stack([(path @ path.T).numpy() / path.shape[1] for path in paths])
        shape = (3, len(self.bands), len(self.samples[0].velocity[0]))
        deviations = np.zeros((*shape, len(self.schedule)))
        for trial in trials:
            first, last = 0 if trial.nudges else 1, None if trial.shows_gains else 1
            for sample in trial.samples[first:last]:
                (ee, de, dd), energy = self._deviation(sample)
                explained = de[:, 0] ** 2 / (ee[:, 0] + 1e-30)
                if sample is trial.samples[0]:  # A nudge says nothing of a real error's effect.
                    roughness = (dd[:, 0] - explained).clip(min=0) / (2 * energy + 1e-30)
                    continue
                noise = 0 if roughness is None else 2 * roughness * energy
                dd[:, 0] = np.maximum(dd[:, 0] - noise, explained)
                deviations[..., sample.index] += pictures * np.stack([ee, de, dd])
        values = np.array([path.shape[1] for path in paths])
        return PathStatistics(pictures, values, pictures * products, deviations, roughness)

    def _deviation(self, own: EvaluationSample) -> tuple[np.ndarray, float]:
        """Returns e.e, d.e and d.d as (3, bands, parts), and the mean square of the detail."""
        near = [s for s in self.samples if s.index == own.index and np.isclose(s.time, own.time)]
        by_time = {round(each.time, 6): each for each in self.samples}
        near = near or sorted(by_time.values(), key=lambda each: abs(each.time - own.time))[:4]
        weights, products = lagrange(np.array([each.time for each in near]), own.time), []
        for band in range(len(self.bands)):
            d = own.velocity[band] - weighted_sum(weights, (each.velocity[band] for each in near))
            e = own.latent[band] - weighted_sum(weights, (each.latent[band] for each in near))
            d, e = d.double(), e.double().expand_as(d)
            d[1:] -= d[0]
            products.append(torch.stack([e * e, d * e, d * d]).mean(-1).numpy())
        return np.stack(products, 1), float(near[0].velocity[0][0].square().mean())


@dataclass
class _Watched:
    """A request whose answers a `Recorder` sees."""

    request: Request
    recorder: Recorder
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
