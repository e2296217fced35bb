"""What a step policy is told before a run, and what it is asked at each evaluation.

An evaluation is one prediction that the sampler asks for. A real one runs the model, and a skipped
one does not. Every model is treated as a flow model (Lipman et al., arXiv:2210.02747):

    x = alpha * picture + sigma * noise      scale = alpha + sigma      t = sigma / scale
    velocity = (x / scale - denoised) / t

Unlike an eps model's own variables, these stay of one size from pure noise to the finished picture.

A velocity has the shape (parts, *latent). Part 0 is the guided prediction. cfg_pp samplers also
read the negative prompt's, which is then part 1.

The response R has the shape (parts, evaluations + 1, evaluations). R[c, k, j] is how much of part c
of velocity j is in the sampler's latent at evaluation k, and its last row is for the result. Under
euler it is the length of step j for every j < k. It is measured by rehearsing the sampler.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from ..decision import Decision

LEAST_OFFSET, SMALL_LATENT, LARGEST_OFFSET = 0.001, 700, 0.05


@dataclass(frozen=True)
class EvaluationSchedule:
    """The evaluations that a sampler will ask for, in order."""

    sigmas: np.ndarray
    scales: np.ndarray
    restarts: tuple[int, ...] = ()  # The conditioning changes at these evaluations.
    size: float = math.inf  # It counts the values of one picture's latent.

    def __len__(self) -> int:
        return len(self.sigmas)

    @property
    def times(self) -> np.ndarray:
        return self.sigmas / self.scales

    @property
    def offset(self) -> float:
        """The coarsest shapes are decided about this far under t = 1, and later in a thumbnail."""
        return min(LEAST_OFFSET + (SMALL_LATENT / self.size) ** 2, LARGEST_OFFSET)

    def velocity(self, index: int, x: torch.Tensor, denoised: torch.Tensor) -> torch.Tensor:
        return (x - float(self.scales[index]) * denoised) / float(self.sigmas[index])

    def denoised(self, index: int, x: torch.Tensor, velocity: torch.Tensor) -> torch.Tensor:
        return (x - float(self.sigmas[index]) * velocity) / float(self.scales[index])


class Request(Protocol):
    """One evaluation that the sampler asks for."""

    @property
    def has_changed(self) -> bool:
        """After `compute` or `skip`, it tells if cfg, the prompts or a patch have changed."""

    def compute(self, x: torch.Tensor) -> torch.Tensor:
        """Runs the model, and returns the denoised latent's parts, stacked."""

    def skip(self, x: torch.Tensor, forecast: torch.Tensor) -> None:
        """Lets other nodes run on a forecast of what `compute` would give. That may follow."""

    def at(self, sigma: float, scale: float) -> "Request":
        """Returns the same request at another sigma."""


class StepPolicy(Protocol):
    def predict(self, x: torch.Tensor, request: Request) -> tuple[torch.Tensor, Decision]:
        """Returns what `request.compute(x)` would give, for the schedule's next evaluation."""
