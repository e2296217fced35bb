"""Explains why a block cache skipped nothing, and which setting to change."""

from collections import Counter
from dataclasses import dataclass

from ...cache_backends.decision import Reason
from ..reporting.records import CallRecord

BYPASSES_GUIDER = (
    "this sampler or guider calls the model without ComfyUI's prediction wrappers. "
    "Use a core sampler and guider"
)
# In the order in which they are worth mentioning.
_CAUSES = {
    Reason.DISABLED: "{threshold} is 0. Raise it to turn the cache on",
    Reason.HOOKS_NOT_CALLED: (
        "the model never called its block hooks: another node has replaced or compiled its "
        "forward. Remove that node or its pack"
    ),
    Reason.OUTSIDE_GUIDER: BYPASSES_GUIDER,
    Reason.UNSUPPORTED_MODEL: "the guider ran a model that this cache does not support",
    Reason.SKIP_LIMIT: "{limit} is 0. Raise it, or use -1 for no limit",
    Reason.ABOVE_THRESHOLD: (
        "the smallest distance, {smallest:.3g}, was not under {threshold}. "
        "Raise {threshold} above it, or use more steps"
    ),
    Reason.OUT_OF_RANGE: (
        "the change between steps was outside the range of the polynomial. "
        "Set model_type to 'self-calibrating', which has no range"
    ),
    Reason.OUTSIDE_WINDOW: (
        "no step that could be skipped lies between start_percent and end_percent. Widen them"
    ),
    Reason.NO_HISTORY: (
        "the model's inputs were of a new kind on every step, as with context windows that move. "
        "Keep the windows and conditioning fixed"
    ),
}


@dataclass(frozen=True)
class InputNames:
    """What a cache's node calls its settings."""

    threshold: str
    limit: str
    warmup: str | None = None


def why_nothing_was_skipped(calls: list[CallRecord], steps: int, names: InputNames) -> str:
    reasons = Counter(call.decision.reason for call in calls)
    if len({call.stream for call in calls}) <= len(calls) // 2 or steps == 1:
        del reasons[Reason.NO_HISTORY]  # every stream starts without one
    reason = next((reason for reason in _CAUSES if reason in reasons), None)
    if reason is None:
        remedy = f"Lower {names.warmup}, or use more steps" if names.warmup else "Use more steps"
        return f"all {steps} steps are warm-up or must compute. {remedy}; few steps gain little"
    misses = (call.decision for call in calls if call.decision.reason is Reason.ABOVE_THRESHOLD)
    return _CAUSES[reason].format(
        threshold=names.threshold,
        limit=names.limit,
        smallest=min((d.distance for d in misses if d.distance is not None), default=float("nan")),
    )
