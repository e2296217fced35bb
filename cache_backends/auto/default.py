"""Builds the policy that needs to know nothing of the model, for a sampler and a budget."""

import numpy as np
import torch

from .forecast import Forecaster
from .holding import Holder
from .policy import EvaluationSchedule, StepPolicy


def default_policy(
    schedule: EvaluationSchedule,
    response: np.ndarray | None,
    real: list[int],
    mask: torch.Tensor | None,
) -> StepPolicy:
    """It computes the `real` evaluations."""
    if response is None:
        return Holder(schedule, real)
    return Forecaster(schedule, response, real, mask)
