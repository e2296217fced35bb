"""Lets a step policy answer a run's evaluations, for as long as they are the rehearsed ones."""

import math

import torch

from ....cache_backends.auto.policy import StepPolicy
from ....cache_backends.decision import Decision, Reason
from ...devices import return_freed_memory
from ...options import Options
from ...sampling.job import SamplingJob
from ...sampling.method import Evaluation, MethodRun, StartOver
from .requests import (
    ERRATIC,
    LARGEST_DEPARTURE,
    Answers,
    GuidedEvaluation,
    GuiderHistory,
    GuiderRequest,
)

# The default policy holds up to this many latents, under cfg_pp or while it recomputes steps.
LATENTS_HELD = 24
USELESS_MISS = 0.7  # A forecast that misses by more has under half of the velocity's energy right.


class PolicyRun(MethodRun):
    def __init__(self, policy: StepPolicy, job: SamplingJob, known: Answers | None = None) -> None:
        """`known` has the model's answers to the first evaluation, from an earlier run."""
        self.unforeseen_sigma: float | None = None  # From this one on, everything was computed.
        self._policy: StepPolicy | None = policy
        schedule, hooks = job.rehearsal.schedule, job.rehearsal.hooks
        self._expected = zip(schedule.sigmas.tolist(), schedule.scales.tolist(), hooks, strict=True)
        self.history, self._mask = GuiderHistory(any(hooks), known or {}), job.mask
        self._correction: torch.Tensor | None = None
        self._has_skipped = self.has_started_over = False
        self._index, self._count = 0, len(schedule)
        self._useless = 0  # It counts such misses in a row.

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
        if decision.reuse and guided.departure is not None:
            prediction = torch.cat([prediction[:1] + guided.departure, prediction[1:]])
        self._has_skipped |= decision.reuse
        if decision.distance is not None:
            self._judge(decision.distance, guided.has_rest)
        best, guided.best = guided.best, None
        self._correction = None if best is None else best - prediction[0]
        return guided.hand_over(x, prediction)

    def _judge(self, miss: float, has_rest: bool) -> None:
        self._useless = self._useless + 1 if miss > USELESS_MISS else 0
        if self._useless == 2:
            self.history.gave_up = "its forecasts did no better than a coarser step"
            # Computing the rest would cost nearly a plain run, and keep the errors so far. But a
            # guider with a memory may not bear a second run.
            self.has_started_over = not has_rest and 2 * self._index <= self._count
            if self.has_started_over:
                raise StartOver
        elif has_rest and not self._has_skipped and miss > LARGEST_DEPARTURE:
            self.history.gave_up = ERRATIC  # No forecast has entered the guider's memory yet.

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
        self._index += 1
        return next(self._expected, (0.0, 1.0, 0))
