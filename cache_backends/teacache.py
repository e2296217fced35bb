"""TeaCache (Liu et al., arXiv:2411.19108) skips the blocks while their output should change little.

The signal s is a cheap tensor from before the blocks. Their residual r = output - input is
(batch, tokens, width). A polynomial f estimates the output's relative change from the signal's:

    total += f(|s - previous s|_1 / |previous s|_1)

While total < rel_l1_thresh, the output is input + r. Otherwise r is computed, and total is reset.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch

from .coefficients import Polynomial
from .decision import Decision, Reason, Reduce, Tokens, check_window, l1_sums, storage_device

AUTO = "auto"
SELF_CALIBRATING = "self-calibrating"
SKETCH_STRIDE = 32  # self-calibration watches one channel in this many


@dataclass(frozen=True)
class TeaCacheConfig:
    name: ClassVar[str] = "TeaCache"

    model_type: str = AUTO
    rel_l1_thresh: float = 0.25
    start_percent: float = 0.0
    end_percent: float = 1.0
    cache_device: str = "auto"
    max_consecutive_skips: int = 3
    calibration: Polynomial | None = None  # the user's own, in place of model_type

    def __post_init__(self) -> None:
        if not self.rel_l1_thresh >= 0:
            raise ValueError(f"rel_l1_thresh must be 0 or more, not {self.rel_l1_thresh}.")
        check_window(self.start_percent, self.end_percent)

    @property
    def is_off(self) -> bool:
        return self.rel_l1_thresh == 0


class SelfCalibration:
    """Stands in for the polynomial f: a line through zero, refitted at every computed step."""

    warmup = 2
    computes_last_step = True

    def __init__(self) -> None:
        self._slope: float | None = None
        self._travelled = 0.0
        self._sketch: torch.Tensor | None = None
        self.unread_sums: torch.Tensor | None = None

    def observe(self, residual: torch.Tensor) -> None:
        sketch = residual[..., ::SKETCH_STRIDE].clone()
        if self._sketch is not None:
            # Read along with the next distance, so that it costs no synchronisation.
            self.unread_sums = l1_sums(sketch, self._sketch)
        self._sketch = sketch

    def refit(self, output_change: float) -> tuple[float, float] | None:
        """Refits the line, and returns its new point (signal's change, output's change), if any."""
        travelled, self._travelled, self.unread_sums = self._travelled, 0.0, None
        if not (travelled > 0 and math.isfinite(travelled + output_change)):
            return None
        self._slope = output_change / travelled
        return travelled, output_change

    def estimate(self, change: float) -> float | None:
        self._travelled += change
        return None if self._slope is None else self._slope * change


class TeaCache:
    def __init__(self, config: TeaCacheConfig, polynomial: Polynomial | None, steps: int) -> None:
        self._config = config
        self._fit = polynomial or SelfCalibration()
        self._steps = steps
        self._signal: torch.Tensor | None = None
        self._residual: Tokens | None = None
        self._accumulated = 0.0
        self._skips = 0

    def decide(self, probe: torch.Tensor, step: int, reduce: Reduce | None = None) -> Decision:
        change, point = self._signal_change(probe, reduce)
        estimate = None if change is None else self._fit.estimate(change)
        total = None if estimate is None else self._accumulated + estimate
        if total is not None and not math.isfinite(total):
            total = None
        decision = Decision(
            self._reason(step, change, total), total, self._config.rel_l1_thresh, point
        )
        if decision.reuse and total is not None:
            self._accumulated, self._skips = total, self._skips + 1
        else:
            # Dropped now, the old residual makes room for the new one.
            self._accumulated, self._skips, self._residual = 0.0, 0, None
        return decision

    def _signal_change(
        self, signal: torch.Tensor, reduce: Reduce | None
    ) -> tuple[float | None, tuple[float, float] | None]:
        previous = self._signal
        self._signal = signal.to(storage_device(self._config.cache_device, signal))
        if previous is None:
            return None, None
        sums = l1_sums(signal, previous.to(signal.device))
        if isinstance(self._fit, SelfCalibration) and self._fit.unread_sums is not None:
            change, output_change = _ratios(reduce, sums, self._fit.unread_sums)
            return change, self._fit.refit(output_change)
        return _ratios(reduce, sums)[0], None

    def _reason(self, step: int, change: float | None, total: float | None) -> Reason:
        config = self._config
        if step < self._fit.warmup:
            return Reason.WARMUP
        if step == self._steps - 1 and self._fit.computes_last_step:
            return Reason.LAST_STEP
        if not config.start_percent <= step / self._steps <= config.end_percent:
            return Reason.OUTSIDE_WINDOW
        if total is None:
            fitted = change is not None and isinstance(self._fit, Polynomial)
            return Reason.OUT_OF_RANGE if fitted else Reason.NO_HISTORY
        if total >= config.rel_l1_thresh:
            return Reason.ABOVE_THRESHOLD
        if 0 <= config.max_consecutive_skips <= self._skips:
            return Reason.SKIP_LIMIT
        return Reason.BELOW_THRESHOLD

    def remember(self, residual: Tokens) -> None:
        image, text = residual
        if isinstance(self._fit, SelfCalibration):
            self._fit.observe(image)
        device = storage_device(self._config.cache_device, image)
        self._residual = Tokens(image.to(device), None if text is None else text.to(device))

    def recall(self) -> Tokens:
        if self._residual is None:
            raise RuntimeError("TeaCache was asked for a residual before it was given one.")
        return self._residual


def _ratios(reduce: Reduce | None, *sums: torch.Tensor) -> list[float]:
    """Divides each pair of sums. This is the only read from the device that a decision makes."""
    pairs = reduce(torch.stack(sums)) if reduce else torch.stack(sums)
    return [top / bottom if bottom else math.inf for top, bottom in pairs.tolist()]
