"""What a step policy is told before a run, and what it is asked at each evaluation.

Every model is treated as a flow model. With x = alpha * picture + sigma * noise, its scale is
alpha + sigma, its time t is sigma / scale, and its velocity is (x / scale - denoised) / t. Unlike
an eps model's own variables, these stay of one size from pure noise to the finished picture.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from ..decision import Decision

# The share of a small change of the latent that the denoised latent follows. The rest is noise.
SIGNAL_SHARE = 0.3


@dataclass(frozen=True)
class EvaluationSchedule:
    """The evaluations that a sampler will ask for, in order."""

    sigmas: np.ndarray
    scales: np.ndarray
    restarts: tuple[int, ...] = ()  # evaluations at which the conditioning changes

    def __len__(self) -> int:
        return len(self.sigmas)

    @property
    def times(self) -> np.ndarray:
        return self.sigmas / self.scales

    def velocity(self, index: int, x: torch.Tensor, denoised: torch.Tensor) -> torch.Tensor:
        return (x - float(self.scales[index]) * denoised) / float(self.sigmas[index])

    def denoised(self, index: int, x: torch.Tensor, velocity: torch.Tensor) -> torch.Tensor:
        return (x - float(self.sigmas[index]) * velocity) / float(self.scales[index])


class Request(Protocol):
    """One evaluation that the sampler asks for."""

    def compute(self, x: torch.Tensor) -> torch.Tensor:
        """Stacks what the sampler reads: the denoised latent, and under cfg_pp the uncond's."""

    def has_changed(self, x: torch.Tensor) -> bool:
        """Whether the model is asked something else than before, as when cfg drops."""


class StepPolicy(Protocol):
    def predict(self, x: torch.Tensor, request: Request) -> tuple[torch.Tensor, Decision]:
        """What `request.compute(x)` would give, for the schedule's next evaluation."""
