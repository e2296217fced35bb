"""Builds the policy that needs to know nothing of the model, for a sampler and a budget."""

import numpy as np
import torch

from .forecast import Forecaster
from .holding import Holder
from .own_sigmas import AtOwnSigmas, can_refine, refined
from .placement import cautious_positions, positions_between
from .policy import EvaluationSchedule, StepPolicy


def default_policy(
    schedule: EvaluationSchedule,
    response: np.ndarray | None,
    budget: int,
    mask: torch.Tensor | None,
    as_fewer_steps: bool = False,
) -> StepPolicy:
    """With `as_fewer_steps`, the model runs at the sigmas of a shorter schedule."""
    if response is None:
        return Holder(schedule, budget)
    positions = cautious_positions(schedule, response, budget)
    if as_fewer_steps:
        positions = positions_between(schedule, budget, 0)
    if positions is None or not can_refine(schedule):
        return Forecaster(schedule, response, budget, mask)
    fine = refined(schedule, response, positions.tolist())
    planned = np.searchsorted(fine.positions, positions).tolist()
    return AtOwnSigmas(Forecaster(fine.schedule, fine.response, budget, mask, planned), fine)
