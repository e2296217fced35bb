"""Auto Cache's part of a sampling run."""

import math

import torch
from comfy.samplers import CFGGuider, Sampler

from ....cache_backends.auto.config import AutoCacheConfig
from ....cache_backends.auto.forecast import Forecaster
from ....cache_backends.auto.holding import Holder
from ....cache_backends.auto.placement import evaluation_budget
from ....cache_backends.auto.policy import StepPolicy
from ....cache_backends.decision import Decision, Reason
from ..rehearsal import CannotForecast, rehearse
from .requests import Guide, GuiderRequest, Options, RequestHistory


class Budget:
    def __init__(
        self,
        config: AutoCacheConfig,
        sampler: Sampler,
        guider: CFGGuider,
        sigmas: torch.Tensor,
        latent_shape: torch.Size,
        mask: torch.Tensor | None,
    ) -> None:
        self.held_back = ""  # why less is skipped than was asked for
        self.adds_noise = self.only_holds = False
        self._policy: StepPolicy | None = None
        self._idle_reason = Reason.DISABLED
        if config.speedup == 1:
            self.held_back = "speedup is 1. Raise it to turn the cache on"
            return
        try:
            rehearsal = rehearse(sampler, guider, sigmas, latent_shape)
        except CannotForecast as cause:
            self.held_back = str(cause)
            return
        schedule, response = rehearsal.schedule, rehearsal.response
        real = evaluation_budget(schedule, config.speedup)
        if real > len(schedule) / config.speedup + 1e-9:
            self.held_back = (
                f"this run has only {len(schedule)} evaluations, and forecasts need {real} of "
                "them to be real. Use more steps, or a lower speedup"
            )
        if real == len(schedule):
            return
        self.adds_noise, self.only_holds = rehearsal.adds_noise, response is None
        if response is None:
            self._policy = Holder(schedule, real)
        else:
            self._policy = Forecaster(schedule, response, real, mask)
        self._expected = iter(schedule.sigmas.tolist())
        self._history = RequestHistory(rehearsal.hooks)

    def predict(
        self, x: torch.Tensor, sigma: torch.Tensor, options: Options, run: Guide, dry: Guide
    ) -> tuple[torch.Tensor, Decision]:
        """`run` evaluates the guider, and `dry` does so without a record."""
        if self._policy and not math.isclose(float(sigma), next(self._expected, 0), rel_tol=1e-3):
            self.held_back = (
                f"the sampler asked for an unforeseen sigma, {float(sigma):.4g}, so every step "
                "from there on was computed. Another node changes the steps while they run: "
                "remove it, or use Apply Cache-DiT"
            )
            self._idle_reason = Reason.FALLBACK
            self.release()
        if self._policy is None:
            return run(x, options), Decision(self._idle_reason)
        request = GuiderRequest(self._history, options, run, dry)
        prediction, decision = self._policy.predict(x, request)
        return request.hand_over(prediction), decision

    def release(self) -> None:
        if self._policy is not None:
            self._history.answers.clear()
        self._policy = None
