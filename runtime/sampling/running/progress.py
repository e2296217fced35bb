"""One progress bar for a sampler's own steps, and for the runs that methods make after them."""

from collections.abc import Callable

import torch
from comfy.utils import ProgressBar

from ..method import MethodRun


class Progress:
    """The sampler's callback draws the first part of the bar, with its previews."""

    def __init__(self, callback: Callable[..., object] | None, methods: list[MethodRun]) -> None:
        self._callback, self._methods = callback, methods
        self._step = self._steps = self._done = 0

    def step(self, step: int, denoised: torch.Tensor, x: torch.Tensor, steps: int) -> object:
        self._step, self._steps = step, steps
        return self._callback and self._callback(step, denoised, x, self._total())

    def computed(self) -> None:
        """Counts a real evaluation of a later run."""
        self._done += 1
        self._show(done := self._step + 1 + self._done, max(self._total(), done))

    def deliver(self, denoised: torch.Tensor | None, latent: torch.Tensor) -> None:
        """A sampler's node takes its `denoised_output` from the last callback."""
        if denoised is not None:
            self.step(self._steps - 1, denoised, latent, self._steps)

    def finish(self) -> None:
        if self._done or self._total() > self._steps:
            self._show(self._total(), self._total())

    def _total(self) -> int:
        return self._steps + sum(method.evaluations_ahead for method in self._methods)

    def _show(self, done: int, total: int) -> None:
        if self._callback:
            ProgressBar(total).update_absolute(done)
