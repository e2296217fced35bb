"""Step policies that watch a plain run, and then fast runs of the same picture."""

from dataclasses import dataclass

import numpy as np
import torch

from ..auto.policy import EvaluationSchedule, Request, StepPolicy
from ..decision import Decision, Reason
from .bands import Bands
from .policy import AnsweredRequest
from .statistics import PathStatistics


@dataclass(frozen=True)
class EvaluationSample:
    """A few values of each band of one evaluation, kept on the CPU."""

    latent: list[torch.Tensor]
    velocity: list[torch.Tensor]  # Each has the shape (parts, values).

    @classmethod
    def of(
        cls,
        bands: Bands,
        schedule: EvaluationSchedule,
        index: int,
        x: torch.Tensor,
        answer: torch.Tensor,
    ) -> "EvaluationSample":
        parts = map(bands.sample, schedule.velocity(index, x, answer))
        velocity = [torch.stack(band) for band in zip(*parts, strict=True)]
        return cls(bands.sample(x / float(schedule.scales[index])), velocity)


class PathRecorder:
    """Computes every evaluation, and changes none."""

    def __init__(self, schedule: EvaluationSchedule, bands: Bands) -> None:
        self.schedule, self.bands = schedule, bands
        self.samples: list[EvaluationSample] = []
        self.changes: list[int] = []  # At these, cfg, the conditioning or a patch changed.
        self.first_answer = torch.empty(0)

    def predict(self, x: torch.Tensor, request: Request) -> tuple[torch.Tensor, Decision]:
        index, given = len(self.samples), x.clone()  # Another node may write to its input.
        answer = request.compute(x)
        if index == 0:
            self.first_answer = answer.clone()
        if request.has_changed(x):
            self.changes.append(index)
        self.samples.append(EvaluationSample.of(self.bands, self.schedule, index, given, answer))
        return answer, Decision(Reason.NO_CACHE)

    def statistics(self, pictures: int) -> PathStatistics:
        paths = []
        for band, start in enumerate(self.samples[0].latent):
            velocities = torch.stack([sample.velocity[band] for sample in self.samples], dim=1)
            paths.append(torch.cat([start[None], velocities.flatten(0, 1)]).double())
        products = np.stack([(path @ path.T).numpy() / path.shape[1] for path in paths])
        return PathStatistics(
            pictures,
            np.array([path.shape[1] for path in paths]),
            pictures * products,
            np.zeros((3, len(paths), len(self.first_answer), len(self.samples))),
        )


class DeviationRecorder:
    """Wraps a fast run's policy, and records how far its real evaluations are off the path."""

    def __init__(self, policy: StepPolicy, plain: PathRecorder) -> None:
        self._policy, self._plain, self._index = policy, plain, -1
        self.deviations = np.zeros(
            (3, len(plain.bands), len(plain.first_answer), len(plain.samples))
        )

    def predict(self, x: torch.Tensor, request: Request) -> tuple[torch.Tensor, Decision]:
        self._index, self._request = self._index + 1, request
        is_first = self._index == 0  # The plain run has answered that one.
        return self._policy.predict(
            x, AnsweredRequest(self._plain.first_answer) if is_first else self
        )

    def compute(self, x: torch.Tensor) -> torch.Tensor:
        plain, index = self._plain, self._index
        answer = self._request.compute(x.clone())
        own, wanted = (
            EvaluationSample.of(plain.bands, plain.schedule, index, x, answer),
            plain.samples[index],
        )
        for band in range(len(plain.bands)):
            d = (own.velocity[band] - wanted.velocity[band]).double()
            d[1:] -= d[0]
            e = (own.latent[band] - wanted.latent[band]).double().expand_as(d)
            self.deviations[:, band, :, index] = torch.stack([e * e, d * e, d * d]).mean(-1).numpy()
        return answer

    def has_changed(self, x: torch.Tensor) -> bool:
        return self._request.has_changed(x)
