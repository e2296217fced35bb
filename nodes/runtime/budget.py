"""Auto Cache's part of a sampling run."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...cache_backends.decision import Decision, Reason
from ...cache_backends.forecast import AutoCacheConfig, Forecaster
from ...cache_backends.holding import Holder
from .rehearsal import CannotForecast, rehearse
from .schedule import Schedule


class Budget:
    def __init__(
        self,
        config: AutoCacheConfig,
        schedule: Schedule,
        sampler: Any,
        guider: Any,
        mask: torch.Tensor | None,
    ) -> None:
        self.held_back = ""  # why less is skipped than was asked for
        self._forecaster: Forecaster | Holder | None = None
        self._sigmas: list[float] = []
        if config.speedup == 1:
            self.held_back = "speedup is 1. Raise it to turn the cache on"
            return
        try:
            course = rehearse(schedule, sampler, guider)
        except CannotForecast as cause:
            self.held_back = str(cause)
            return
        real = course.budget(config.speedup)
        if real > len(course) / config.speedup + 1e-9:
            self.held_back = (
                f"{real} of this run's {len(course)} evaluations are the fewest that forecasts "
                "can rest on. Use more steps, or a lower speedup"
            )
        if real < len(course):
            # heunpp2 looks ahead and comes back, so its sigmas are no axis to interpolate on.
            only_hold = schedule.injects_noise or (np.diff(course.sigmas) > 1e-6).any()
            self._forecaster = Holder(course, real) if only_hold else Forecaster(course, real, mask)
            self._sigmas = course.sigmas.tolist()[::-1]

    def predict(
        self, x: torch.Tensor, sigma: torch.Tensor, evaluate: Callable[[torch.Tensor], torch.Tensor]
    ) -> tuple[torch.Tensor, Decision]:
        if self._forecaster is None:
            return evaluate(x), Decision(Reason.DISABLED)
        if not self._sigmas or not math.isclose(float(sigma), self._sigmas.pop(), rel_tol=1e-3):
            raise RuntimeError(
                "Apply Auto Cache: another node changes the sampler's steps while it runs, so "
                "they cannot be forecast. Remove one of the two."
            )
        return self._forecaster.predict(x, evaluate)

    def release(self) -> None:
        self._forecaster = None
