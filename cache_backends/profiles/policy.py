"""The step policy that follows a profile's plan.

As under the default policy, the sampler gets forecasts, the model is evaluated where the latent
would be had it got the best estimates, and the last evaluation makes up the difference.
"""

from dataclasses import dataclass

import numpy as np
import torch

from ..auto.forecast import Forecaster
from ..auto.placement import evaluation_budget
from ..auto.policy import EvaluationSchedule, Request
from ..decision import Decision, Reason
from .bands import Bands
from .planning import EvaluationPlan

# A profile has failed when a forecast misses by this many times what it expected, and not little.
MISS_RATIO, LEAST_MISS = 5.0, 0.1


@dataclass
class AnsweredRequest:
    """A request whose answer is known already."""

    answer: torch.Tensor

    def compute(self, x: torch.Tensor) -> torch.Tensor:
        return self.answer

    def has_changed(self, x: torch.Tensor) -> bool:
        return False


class ProfilePolicy:
    def __init__(
        self,
        plan: EvaluationPlan,
        schedule: EvaluationSchedule,
        response: np.ndarray,
        bands: Bands,
        mask: torch.Tensor | None,
        changes: tuple[int, ...] | None,
    ) -> None:
        """`changes` are where the request changed in learning. With None, it never falls back."""
        self.fallback_cause = ""  # once the default policy has taken over
        self._plan, self._schedule, self._response = plan, schedule, response
        self._bands, self._mask, self._changes = bands, mask, changes
        self._known: list[torch.Tensor] = []  # by band: the start latent, and real velocities
        self._returned = np.zeros_like(plan.mixes[-1])  # as mixes, what the sampler has been given
        self._fallback: Forecaster | None = None
        self._debt_ends = len(schedule)  # the first evaluation that is not this policy's
        self._index = self._stage = self._count_known = 0

    def predict(self, x: torch.Tensor, request: Request) -> tuple[torch.Tensor, Decision]:
        index = self._index
        if index == 0:
            tensors = self._returned.shape[2]
            self._known = [band.new_zeros(tensors, *band.shape) for band in self._bands.split(x)]
            self._keep(x / float(self._schedule.scales[0]))
        if self._fallback is not None:
            velocity, decision = self._by_default_policy(self._fallback, x, request)
        elif index in self._plan.real or self._is_unforeseen(x, request):
            velocity, decision = self._compute(x, request)
        else:
            self._returned[:, self._rows, : self._count_known] = self._estimates[:, self._rows]
            velocity, decision = self._forecast(x), Decision(Reason.FORECAST)
        if index == len(self._schedule) - 1:
            velocity[0] += self._debt(index + 1, x) / float(self._response[0, -1, -1])
        self._index += 1
        return self._schedule.denoised(index, x, velocity), decision

    def _compute(self, x: torch.Tensor, request: Request) -> tuple[torch.Tensor, Decision]:
        index, shifted = self._index, self._shifted(x)
        answer = request.compute(shifted)
        velocity = self._schedule.velocity(index, shifted, answer)
        sigma = f"sigma {self._schedule.sigmas[index]:.3g}"
        if self._is_unforeseen(x, request):
            cause = f"cfg, the conditioning or a patch changed at {sigma}, unlike in learning"
            return self._fall_back(cause, x, answer)
        miss = self._miss(velocity[0], self._forecast(x)[0]) if index else None
        expected = self._plan.expected_misses[self._stage]
        if self._changes is not None and miss and miss > max(MISS_RATIO * expected, LEAST_MISS):
            cause = (
                f"a forecast missed by {miss:.0%} at {sigma}, against {expected:.0%} in learning"
            )
            return self._fall_back(cause, x, answer)
        for row, part in zip(self._rows, velocity, strict=True):
            self._returned[:, row, self._count_known] = 1
            self._keep(part)
        self._stage += 1
        return velocity, Decision(Reason.BUDGET, miss)

    def _is_unforeseen(self, x: torch.Tensor, request: Request) -> bool:
        if self._changes is None:
            return False
        return request.has_changed(x) and self._index not in self._changes

    def _miss(self, velocity: torch.Tensor, forecast: torch.Tensor) -> float:
        pair = [velocity - forecast, velocity]
        if self._mask is not None:
            pair = [tensor * self._mask for tensor in pair]
        # Each packed part counts alike, as in the plan.
        error, length = (sum(p.square().mean() for p in self._bands.parts(t)) for t in pair)
        return float(error / (length + 1e-30)) ** 0.5

    def _fall_back(
        self, cause: str, x: torch.Tensor, answer: torch.Tensor
    ) -> tuple[torch.Tensor, Decision]:
        """The debt of the evaluations so far is fixed, and the default policy runs the rest."""
        index, whole = self._index, self._schedule
        restarts = tuple(restart - index for restart in whole.restarts if restart > index)
        rest = EvaluationSchedule(whole.sigmas[index:], whole.scales[index:], restarts)
        budget = evaluation_budget(rest, len(whole) / len(self._plan.real))
        self._fallback = Forecaster(rest, self._response[:, index:, index:], budget, self._mask)
        self._debt_ends, self.fallback_cause = index, cause
        return self._by_default_policy(self._fallback, x, AnsweredRequest(answer))

    def _by_default_policy(
        self, policy: Forecaster, x: torch.Tensor, request: Request
    ) -> tuple[torch.Tensor, Decision]:
        shifted = self._shifted(x)
        denoised, decision = policy.predict(shifted, request)
        return self._schedule.velocity(self._index, shifted, denoised), decision

    @property
    def _rows(self) -> list[int]:
        """Of this evaluation's parts, among the velocities."""
        return list(range(self._index, self._returned.shape[1], len(self._schedule)))

    @property
    def _estimates(self) -> np.ndarray:
        return self._plan.mixes[self._stage]

    def _forecast(self, like: torch.Tensor) -> torch.Tensor:
        return torch.stack([self._mixed(self._estimates[:, row], like) for row in self._rows])

    def _shifted(self, x: torch.Tensor) -> torch.Tensor:
        debt = self._debt(self._index, x)
        return x + (debt if self._mask is None else debt * self._mask**2)

    def _debt(self, index: int, like: torch.Tensor) -> torch.Tensor:
        """In the latent of evaluation `index`, or after the last one in the result."""
        weights = self._response[:, index].copy()
        weights[:, self._debt_ends :] = 0
        owed = self._estimates - self._returned[..., : self._count_known]
        return self._mixed(weights.ravel() @ owed, like)

    def _mixed(self, mix: np.ndarray, like: torch.Tensor) -> torch.Tensor:
        weights = torch.from_numpy(mix).to(like.dtype).to(like.device)
        bands = [
            torch.tensordot(own, known[: len(own)], 1)
            for own, known in zip(weights, self._known, strict=True)
        ]
        return self._bands.join(bands, like)

    def _keep(self, tensor: torch.Tensor) -> None:
        for known, band in zip(self._known, self._bands.split(tensor), strict=True):
            known[self._count_known] = band
        self._count_known += 1
