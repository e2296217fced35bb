"""The step policy that follows a profile's plan, and keeps its debt as `auto/debt.py` explains.

Its known tensors are the start latent and every real velocity so far. After each real evaluation,
the plan has the weights on those that best estimate every velocity of the run, band by band.
"""

import math
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from ..auto.debt import Debt
from ..auto.forecast import Forecaster
from ..auto.placement import evaluation_budget, placed
from ..auto.policy import EvaluationSchedule, Request
from ..decision import Decision, Reason
from .bands import Bands
from .own_sigmas import AtOwnSigmas, Refinement, refined
from .planning import EvaluationPlan

# A profile has failed when a forecast misses by this many times what it expected, and not little.
MISS_RATIO, LEAST_MISS = 5.0, 0.1


@dataclass
class AnsweredRequest:
    """A request whose answer is known already."""

    answer: torch.Tensor
    has_changed: bool = False

    def compute(self, x: torch.Tensor) -> torch.Tensor:
        return self.answer

    def skip(self, x: torch.Tensor, forecast: torch.Tensor) -> None:
        raise AssertionError("A policy computes its first evaluation.")

    def at(self, sigma: float, scale: float) -> Request:
        return self


class BandedDebt(Debt):
    """Its weights have the shape (bands, velocities, known tensors), with part 0's rows first."""

    def __init__(
        self, response: np.ndarray, tensors: int, bands: Bands, mask: torch.Tensor | None
    ) -> None:
        super().__init__(response, (len(bands), len(response) * response.shape[2], tensors), mask)
        self.count, self._bands = 0, bands  # It has this many known tensors so far.
        self._known: list[torch.Tensor] = []

    def keep(self, tensor: torch.Tensor) -> None:
        bands = self._bands.split(tensor)
        self._known = self._known or [b.new_zeros(self.given.shape[2], *b.shape) for b in bands]
        for known, band in zip(self._known, bands, strict=True):
            known[self.count] = band
        self.count, self._shape = self.count + 1, tensor.shape

    def mixed(self, mix: np.ndarray) -> torch.Tensor:
        """Returns the known tensors' sum under weights of the shape (bands, known tensors)."""
        weights = torch.from_numpy(mix).to(self._known[0].dtype).to(self._known[0].device)
        pairs = zip(weights, self._known, strict=True)
        bands = [torch.tensordot(own, known[: len(own)], 1) for own, known in pairs]
        return self._bands.join(bands, self._shape)

    def at(self, index: int) -> torch.Tensor:
        return self.mixed(self.owed(self._response[:, index].ravel(), slice(self.count)))


@dataclass(frozen=True)
class HardPlan:
    """A plan with more evaluations, for a picture that turns out harder than `difficulty`."""

    plan: EvaluationPlan
    difficulty: float


class ProfilePolicy(AtOwnSigmas):
    def __init__(
        self,
        plan: EvaluationPlan,
        schedule: EvaluationSchedule,
        response: np.ndarray,
        bands: Bands,
        mask: torch.Tensor | None,
        changes: tuple[int, ...] | None,
        hard: HardPlan | None = None,
    ) -> None:
        """`changes` are where the request changed in learning. With None, it never falls back."""
        fine = refined(schedule, response, plan.real)
        self.follower = PlanFollower(plan.on(fine.positions), fine, bands, mask, changes, hard)
        super().__init__(self.follower, fine)


class PlanFollower:
    """It works on the sampler's schedule with the plan's own sigmas in it."""

    def __init__(
        self,
        plan: EvaluationPlan,
        fine: Refinement,
        bands: Bands,
        mask: torch.Tensor | None,
        changes: tuple[int, ...] | None,
        hard: HardPlan | None = None,
    ) -> None:
        self.fallback_cause = ""  # It is set once the default policy has taken over.
        self._plan, self._schedule, self._response = plan, fine.schedule, fine.response
        self._bands, self._mask, self._changes = bands, mask, changes
        self._positions, self._hard = fine.positions, hard
        self._excesses: list[float] = []
        self._debt = BandedDebt(
            fine.response, (hard.plan if hard else plan).mixes[-1].shape[2], bands, mask
        )
        self._fallback: Forecaster | None = None
        self._index = self._stage = 0  # The stage is the number of real evaluations so far.

    def predict(self, x: torch.Tensor, request: Request) -> tuple[torch.Tensor, Decision]:
        index, debt = self._index, self._debt
        if index == 0:
            debt.keep(x / float(self._schedule.scales[0]))
            debt.estimated[..., :1] = self._plan.mixes[0]
        if self._fallback is not None:
            velocity, decision = self._by_default_policy(self._fallback, x, request)
        elif self._positions[index] in self._plan.real:
            velocity, decision = self._compute(x, request)
        else:
            shifted = x + debt.shift(index)
            velocity, decision = self._forecast(), Decision(Reason.FORECAST)
            request.skip(shifted, self._schedule.denoised(index, shifted, velocity))
            if self._is_unforeseen(request):
                velocity, decision = self._compute(x, request)
            else:
                debt.given[:, self._rows] = debt.estimated[:, self._rows]
        if index == len(self._schedule) - 1:
            velocity = debt.repaid(velocity)
        self._index += 1
        return self._schedule.denoised(index, x, velocity), decision

    def _compute(self, x: torch.Tensor, request: Request) -> tuple[torch.Tensor, Decision]:
        index, shifted = self._index, x + self._debt.shift(self._index)
        answer = request.compute(shifted)
        velocity = self._schedule.velocity(index, shifted, answer)
        sigma = f"sigma {self._schedule.sigmas[index]:.3g}"
        if self._is_unforeseen(request):
            cause = f"cfg, the conditioning or a patch changed at {sigma}, unlike in learning"
            return self._fall_back(cause, x, answer)
        miss = self._miss(velocity[0], self._forecast()[0]) if index else None
        expected = self._plan.expected_misses[self._stage]
        if self._changes is not None and miss and miss > max(MISS_RATIO * expected, LEAST_MISS):
            cause = (
                f"a forecast missed by {miss:.0%} at {sigma}, against {expected:.0%} in learning"
            )
            return self._fall_back(cause, x, answer)
        for row, part in zip(self._rows, velocity, strict=True):
            self._debt.given[:, row, self._debt.count] = 1
            self._debt.keep(part)
        if miss and math.isfinite(miss):
            self._excesses.append(20 * math.log10(miss / (expected + 1e-9)))
        self._stage += 1
        is_halfway = self._stage == self._plan.halfway
        if is_halfway and self._hard and (self.difficulty() or 0) > self._hard.difficulty:
            self._plan, self._hard = self._hard.plan.on(self._positions), None
        self._debt.estimated[..., : self._debt.count] = self._plan.mixes[self._stage]
        return velocity, Decision(Reason.BUDGET, miss)

    def difficulty(self) -> float | None:
        """Returns by how many dB the forecasts so far have missed more than the plan expected."""
        return round(min(max(fmean(self._excesses), -100), 100), 2) if self._excesses else None

    def _is_unforeseen(self, request: Request) -> bool:
        index = np.ceil(self._positions[self._index])
        return self._changes is not None and request.has_changed and index not in self._changes

    def _miss(self, velocity: torch.Tensor, forecast: torch.Tensor) -> float:
        pair = [velocity - forecast, velocity]
        if self._mask is not None:
            pair = [tensor * self._mask for tensor in pair]
        # Each track counts alike, as in the plan.
        error, length = (sum(p.square().mean() for p in self._bands.tracks(t)) for t in pair)
        return float(error / (length + 1e-30)) ** 0.5

    def _fall_back(
        self, cause: str, x: torch.Tensor, answer: torch.Tensor
    ) -> tuple[torch.Tensor, Decision]:
        """The debt of the evaluations so far is fixed, and the default policy runs the rest."""
        index, whole = self._index, self._schedule
        restarts = tuple(restart - index for restart in whole.restarts if restart > index)
        rest = EvaluationSchedule(whole.sigmas[index:], whole.scales[index:], restarts, whole.size)
        real = placed(rest, evaluation_budget(rest, len(whole) / len(self._plan.real)))
        self._fallback = Forecaster(rest, self._response[:, index:, index:], real, self._mask)
        is_later = np.arange(self._debt.estimated.shape[1]) % len(whole) >= index
        self._debt.estimated[:, is_later], self.fallback_cause = 0, cause
        return self._by_default_policy(self._fallback, x, AnsweredRequest(answer))

    def _by_default_policy(
        self, policy: Forecaster, x: torch.Tensor, request: Request
    ) -> tuple[torch.Tensor, Decision]:
        shifted = x + self._debt.shift(self._index)
        denoised, decision = policy.predict(shifted, request)
        return self._schedule.velocity(self._index, shifted, denoised), decision

    @property
    def _rows(self) -> list[int]:
        """Lists the rows of the account that belong to this evaluation's parts."""
        return list(range(self._index, self._debt.given.shape[1], len(self._schedule)))

    def _forecast(self) -> torch.Tensor:
        estimates = self._debt.estimated[..., : self._debt.count]
        return torch.stack([self._debt.mixed(estimates[:, row]) for row in self._rows])
