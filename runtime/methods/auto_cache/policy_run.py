"""Lets a step policy answer a run's evaluations, for as long as they are the rehearsed ones."""

import math

import torch

from ....cache_backends.auto.policy import StepPolicy
from ...options import Options
from ...sampling.method import Evaluation, MethodRun
from ...sampling.rehearsal import Rehearsal
from .requests import GuiderRequest, RequestHistory

# The default policy holds up to this many latents, under cfg_pp or while it recomputes steps.
LATENTS_HELD = 24


class PolicyRun(MethodRun):
    def __init__(self, policy: StepPolicy, rehearsal: Rehearsal) -> None:
        self.unforeseen_sigma: float | None = None  # from which on everything was computed
        self._policy: StepPolicy | None = policy
        self._expected_sigmas = iter(rehearsal.schedule.sigmas.tolist())
        self._history = RequestHistory(rehearsal.hooks)

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        if self._policy is not None:
            sigma = float(evaluation.record.sigma)
            if not math.isclose(sigma, next(self._expected_sigmas, 0), rel_tol=1e-3):
                self.unforeseen_sigma = sigma
                self.release()
        if self._policy is None:
            return evaluation.compute(x, options)
        request = GuiderRequest(self._history, options, evaluation)
        prediction, decision = self._policy.predict(x, request)
        evaluation.record.decide(decision)
        return request.hand_over(prediction)

    def release(self) -> None:
        self._history.answers.clear()
        self._policy = None
