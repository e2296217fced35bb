"""What every cache shares: its verdict on a model call, and the distance behind it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, Protocol

import torch

# Sums a tensor over the ranks that share a sequence, so that all of them decide alike.
Reduce = Callable[[torch.Tensor], torch.Tensor]


class Reason(str, Enum):
    """Why a call was computed or reused. Reports store the values."""

    BELOW_THRESHOLD = "below_threshold"  # It was reused, by its distance.
    SCHEDULED_REUSE = "scheduled_reuse"  # It was reused, by a static SCM mask.
    FORECAST = "forecast"  # Auto Cache reused it.
    BUDGET = "budget"  # Auto Cache computed it, as planned.
    REQUEST_CHANGED = "request_changed"  # cfg, the conditioning or a patch changed.
    FORECAST_MISSED = "forecast_missed"  # It was computed, because a forecast failed.
    COMPUTED_LATE = "computed_late"  # It was skipped, and computed in a later step.
    FALLBACK = "fallback"  # The sampler left the sigmas that Auto Cache expected.
    OTHER_CACHE = "other_cache"  # Core's EasyCache or LazyCache reused it.
    ABOVE_THRESHOLD = "above_threshold"
    NO_CACHE = "no_cache"
    DISABLED = "disabled"  # The cache is off, or holds back.
    WARMUP = "warmup"
    NO_HISTORY = "no_history"  # Its stream is new.
    LAST_STEP = "last_step"
    OUTSIDE_WINDOW = "outside_window"
    SCHEDULED_COMPUTE = "scheduled_compute"
    SKIP_LIMIT = "skip_limit"
    OUT_OF_RANGE = "out_of_range"  # Its signal is outside the polynomial's range.
    HOOKS_NOT_CALLED = "hooks_not_called"  # This and the next two are out of the cache's reach.
    OUTSIDE_GUIDER = "outside_guider"
    UNSUPPORTED_MODEL = "unsupported_model"


@dataclass(frozen=True)
class Decision:
    reason: Reason
    distance: float | None = None
    threshold: float | None = None
    # From self-calibration: how far the signal and the residual moved between two computed steps.
    calibration_point: tuple[float, float] | None = None

    @property
    def reuse(self) -> bool:
        return self.reason in (
            Reason.BELOW_THRESHOLD,
            Reason.SCHEDULED_REUSE,
            Reason.FORECAST,
            Reason.OTHER_CACHE,
        )


class Tokens(NamedTuple):
    """A transformer's hidden state between two blocks, or a difference of two."""

    image: torch.Tensor
    text: torch.Tensor | None = None


class SpanCache(Protocol):
    """One stream's memory of what a span of blocks adds to its input."""

    def decide(self, probe: torch.Tensor, step: int, reduce: Reduce | None = None) -> Decision: ...

    def remember(self, residual: Tokens) -> None:
        """Follows every decision to compute. The cache takes the tensors over."""

    def recall(self) -> Tokens:
        """Follows every decision to reuse. The caller must not write to the result."""


def l1_sums(current: torch.Tensor, previous: torch.Tensor) -> torch.Tensor:
    """Numerator and denominator of the relative L1 distance, still on the device."""
    change = (current - previous).abs_().sum(dtype=torch.float32)
    return torch.stack([change, previous.abs().sum(dtype=torch.float32)])


def storage_device(cache_device: str, tensor: torch.Tensor) -> torch.device:
    return torch.device("cpu") if cache_device == "cpu" else tensor.device


def check_window(start_percent: float, end_percent: float) -> None:
    if not start_percent <= end_percent:
        raise ValueError(
            f"start_percent ({start_percent}) is after end_percent ({end_percent}), "
            "so no step could be skipped. Swap them."
        )
