"""Lets a step policy answer a run's evaluations, for as long as they are the rehearsed ones."""

import math

import torch

from ....cache_backends.auto.policy import StepPolicy
from ....cache_backends.decision import Decision, Reason
from ...devices import return_freed_memory
from ...options import Options
from ...sampling.job import SamplingJob
from ...sampling.method import Evaluation, MethodRun
from .requests import Answers, GuidedEvaluation, GuiderHistory, GuiderRequest

# The default policy holds up to this many latents, under cfg_pp or while it recomputes steps.
LATENTS_HELD = 24


class PolicyRun(MethodRun):
    def __init__(self, policy: StepPolicy, job: SamplingJob, known: Answers | None = None) -> None:
        """`known` has the model's answers to the first evaluation, from an earlier run."""
        self.unforeseen_sigma: float | None = None  # From this one on, everything was computed.
        self._policy: StepPolicy | None = policy
        schedule, hooks = job.rehearsal.schedule, job.rehearsal.hooks
        self._expected = zip(schedule.sigmas.tolist(), schedule.scales.tolist(), hooks, strict=True)
        self.history, self._mask = GuiderHistory(any(hooks), known or {}), job.mask
        self._correction: torch.Tensor | None = None

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        self._correction = None
        if self._policy is not None:
            sigma, (expected, scale, hooks) = float(evaluation.record.sigma), self._next()
            if not math.isclose(sigma, expected, rel_tol=1e-3):
                self.unforeseen_sigma = sigma
                self.release()
        if self._policy is None:
            return evaluation.compute(x, options)
        return_freed_memory(x)
        guided = GuidedEvaluation(self.history, evaluation, options, hooks)
        prediction, decision = self._policy.predict(x, GuiderRequest(guided, sigma, scale))
        # The guider may have asked for a batch that had no forecast, and the model then ran.
        has_run = decision.reuse and evaluation.record.calls
        evaluation.record.decide(Decision(Reason.REQUEST_CHANGED) if has_run else decision)
        best, guided.best = guided.best, None
        self._correction = None if best is None else best - prediction[0]
        return guided.hand_over(x, prediction)

    def preview(self, denoised: torch.Tensor) -> torch.Tensor:
        """The sampler's answer makes up for its debt, and is no picture of the denoised latent."""
        correction, self._correction = self._correction, None
        if correction is None or correction.shape != denoised.shape:
            return denoised
        return denoised + (correction if self._mask is None else correction * self._mask)

    def release(self) -> None:
        self.history.offsets.clear()
        self.history.first_answers = self.history.kept_answers = {}
        self._policy = self._correction = None

    def _next(self) -> tuple[float, float, int]:
        return next(self._expected, (0.0, 1.0, 0))
