"""Lets a step policy run the model between the sampler's sigmas, as a run with fewer steps does.

Six of eight sigmas leave gaps of one and two steps, which cost more than six even gaps. So extra
evaluations are put into the schedule that the policy sees. The sampler never reads their velocity,
so their columns of the response are zero. Their latents are interpolated in t from the sampler's
last three, with Lagrange's weights L, and so are their rows of the response:

    x[extra] / scale[extra] = sum over k of L[k] * x[k] / scale[k]

An extra evaluation is made while the sampler waits for the next of its own, which then gets a
forecast. So other nodes still run once for each of the sampler's evaluations.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..auto.debt import weighted_sum
from ..auto.policy import EvaluationSchedule, Request, StepPolicy
from ..decision import Decision

POINTS = 3


@dataclass(frozen=True)
class Refinement:
    """A sampler's schedule and response, with extra evaluations in them."""

    own: EvaluationSchedule
    schedule: EvaluationSchedule
    response: np.ndarray
    positions: np.ndarray  # The sampler's own evaluations are at the whole numbers.
    weights: np.ndarray  # It holds L, as (evaluations of this schedule, the sampler's own).


def is_falling(times: np.ndarray) -> bool:
    return len(times) > 2 and bool((np.diff(times) < 0).all())


def can_refine(schedule: EvaluationSchedule) -> bool:
    """Interpolating in t needs one evaluation for each sigma, and no jump between two."""
    return not schedule.restarts and is_falling(schedule.times)


def lagrange(known: np.ndarray, time: float) -> list[float]:
    """Returns the weights that interpolate values at the `known` times by a polynomial."""
    return [np.prod((time - known[known != own]) / (own - known[known != own])) for own in known]


def refined(own: EvaluationSchedule, response: np.ndarray, extra: Sequence[float]) -> Refinement:
    """`extra` holds positions, such as 2.5 for one between evaluations 2 and 3."""
    from scipy.interpolate import PchipInterpolator

    positions = np.union1d(np.arange(len(own)), extra)
    if len(positions) == len(own):
        return Refinement(own, own, response, positions, np.eye(len(own)))
    known = own.times
    times = PchipInterpolator(np.arange(len(own)), known)(positions)
    weights = np.zeros((len(positions), len(own)))
    for row, time, last in zip(weights, times, np.ceil(positions).astype(int), strict=True):
        near = slice(max(0, last + 1 - POINTS), last + 1)
        row[near] = lagrange(known[near], time)
    scales = 1 / (weights @ (1 / own.scales))  # A scale's inverse is 1 or 1 - t, so this is exact.
    rows = (scales[:, None] * weights / own.scales) @ response[:, :-1]
    wide = np.zeros((len(response), len(positions) + 1, len(positions)))
    wide[..., positions % 1 == 0] = np.concatenate([rows, response[:, -1:]], axis=1)
    schedule = replace(own, sigmas=times * scales, scales=scales)
    return Refinement(own, schedule, wide, positions, weights)


class AtOwnSigmas:
    """Presents a policy on a refined schedule as one on the sampler's own."""

    def __init__(self, policy: StepPolicy, refinement: Refinement) -> None:
        self._policy, self._fine = policy, refinement
        self._latents: deque[torch.Tensor] = deque(maxlen=POINTS)  # Each is divided by its scale.
        self._index = self._fine_index = 0

    def predict(self, x: torch.Tensor, request: Request) -> tuple[torch.Tensor, Decision]:
        fine, index, decisions = self._fine, self._index, []
        if fine.schedule is not fine.own:
            self._latents.append(x / float(fine.own.scales[index]))
        while fine.positions[extra := self._fine_index] < index:
            sigma, scale = float(fine.schedule.sigmas[extra]), float(fine.schedule.scales[extra])
            weights = scale * fine.weights[extra, index + 1 - len(self._latents) : index + 1]
            latent = weighted_sum(weights, self._latents)
            decisions.append(self._policy.predict(latent, request.at(sigma, scale))[1])
            self._fine_index += 1
        denoised, decision = self._policy.predict(x, request)
        self._index, self._fine_index = index + 1, self._fine_index + 1
        return denoised, next((each for each in decisions if not each.reuse), decision)
