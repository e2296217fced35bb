"""Puts a run's records into words: what was skipped, or why nothing was and what to change."""

from collections import Counter

from ...cache_backends.cache_dit import CacheDiTConfig
from ...cache_backends.decision import Reason
from .timeline import Call, Evaluation

# In the order in which they are worth mentioning.
_CAUSES = {
    Reason.DISABLED: "{threshold} is 0. Raise it to turn the cache on",
    Reason.HOOKS_NOT_CALLED: (
        "the model never called its block hooks: another node has replaced or compiled its "
        "forward. Remove that node or its pack"
    ),
    Reason.OUTSIDE_GUIDER: (
        "this sampler or guider calls the model without ComfyUI's prediction wrappers. "
        "Use a core sampler and guider"
    ),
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


def outcome(config: object, calls: list[Call], steps: int, held_back: str) -> str:
    reused = sum(call.decision.reuse for call in calls)
    if not reused:
        return f"nothing was skipped, because {held_back or _cause(config, calls, steps)}."
    ran = sum(call.blocks_run or 0 for call in calls)
    total = sum(call.blocks_total or 0 for call in calls)
    blocks = f" and ran {ran} of {total} blocks" if total else ""
    warning = f" Warning: it held back, because {held_back}." if held_back else ""
    return f"reused {reused} of {len(calls)} model calls{blocks}.{warning}"


def not_finite(calls: list[Call]) -> str:
    reused = sum(call.decision.reuse for call in calls)
    suspect = (
        f"It reused {reused} of {len(calls)} model calls: bypass this node to rule it out"
        if reused
        else "Nothing was skipped, so the cache is not the cause"
    )
    return (
        "Warning: the latent holds NaN or infinity, so the picture will be black or broken. "
        f"{suspect}. The usual ones are fp16 overflow, a damaged model or LoRA, and a NaN input."
    )


def extra_evaluations(evaluations: list[Evaluation]) -> list[str]:
    """Where Auto Cache left its plan."""

    def sigmas_with(reason: Reason) -> str:
        found = (e for e in evaluations if e.calls and e.calls[0].decision.reason is reason)
        return ", ".join(f"{float(evaluation.sigma):.3g}" for evaluation in found)

    notes = []
    if sigmas := sigmas_with(Reason.REQUEST_CHANGED):
        notes.append(
            f"cfg, the conditioning or a patch changed at sigma {sigmas}, so it computed the "
            "steps there."
        )
    if sigmas := sigmas_with(Reason.FORECAST_MISSED):
        notes.append(
            f"Warning: its forecasts missed badly at sigma {sigmas}, so it went back and computed "
            "skipped steps. The speed-up is less than you asked for."
        )
    return notes


def _cause(config: object, calls: list[Call], steps: int) -> str:
    if not calls:
        return "the sampler never called the model"
    is_dit = isinstance(config, CacheDiTConfig)
    reasons = Counter(call.decision.reason for call in calls)
    if len({call.stream for call in calls}) <= len(calls) // 2 or steps == 1:
        del reasons[Reason.NO_HISTORY]  # every stream starts without one
    reason = next((reason for reason in _CAUSES if reason in reasons), None)
    if reason is None:
        remedy = "Lower warmup, or use more steps" if is_dit else "Use more steps"
        return f"all {steps} steps are warm-up or must compute. {remedy}; few steps gain little"
    misses = (call.decision for call in calls if call.decision.reason is Reason.ABOVE_THRESHOLD)
    return _CAUSES[reason].format(
        threshold="rdt" if is_dit else "rel_l1_thresh",
        limit="max_cached_steps or max_continuous_cached_steps"
        if is_dit
        else "max_consecutive_skips",
        smallest=min((d.distance for d in misses if d.distance is not None), default=float("nan")),
    )
