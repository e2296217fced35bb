"""Carries finished runs, and the encode caches' tallies, to the log and to Timing Report.

A patch node has returned before sampling starts, and ComfyUI keeps its result across queues, so
runs are filed here under the prompt that made them. Only the newest prompt's are kept.
"""

import logging
from typing import Any

from comfy_execution.utils import get_executing_context

RUNS_KEPT_WITHOUT_SERVER = 64

logger = logging.getLogger("slipstream")
_runs: list[dict[str, Any]] = []
_tallies: dict[tuple[str | None, str | None, str], dict[str, Any]] = {}  # by prompt, node, encoder


def executing_node() -> str | None:
    return getattr(get_executing_context(), "node_id", None)


def executing_prompt() -> str | None:
    return getattr(get_executing_context(), "prompt_id", None)


def publish(summary: dict[str, Any]) -> None:
    prompt = executing_prompt()
    run = {"prompt_id": prompt, "sampler_node": executing_node(), **summary}
    _runs[:] = [*(earlier for earlier in _runs if earlier["prompt_id"] == prompt), run]
    if prompt is None:
        del _runs[:-RUNS_KEPT_WITHOUT_SERVER]
    for part in filter(None, (run["cache"], run["parallel"])):
        _log(part)


def _log(part: dict[str, Any]) -> None:
    level = logging.WARNING if part["warning"] else logging.INFO
    logger.log(level, "Slipstream %s", part["message"])


def current_runs() -> list[dict[str, Any]]:
    """This prompt's runs; without a server, those since the last call."""
    prompt = executing_prompt()
    runs = [run for run in _runs if run["prompt_id"] == prompt]
    if prompt is None:
        _runs.clear()
    return runs


def tally_encodings(
    node: str | None,
    encoder: str,
    hits: int,
    misses: int,
    saved_ms: float,
    stored_bytes: int,
    warning: str | None,
) -> dict[str, Any]:
    """Adds one call to this prompt's tally for a node's encoder, and returns that."""
    prompt = executing_prompt()
    for key in [key for key in _tallies if key[0] != prompt]:
        del _tallies[key]
    earlier = _tallies.get((prompt, node, encoder), {})
    hits, misses = hits + earlier.get("hits", 0), misses + earlier.get("misses", 0)
    saved_ms += earlier.get("saved_ms", 0)
    warning = warning or earlier.get("cause")
    saving = f", saving about {saved_ms / 1000:.2f} s" if hits and saved_ms > 0 else ""
    message = f"Encode Cache ({encoder}): {hits} reused, {misses} encoded{saving}."
    tally = _tallies[prompt, node, encoder] = {
        **{"node": node, "encoder": encoder, "hits": hits, "misses": misses},
        **{"saved_ms": round(saved_ms, 3), "stored_bytes": stored_bytes, "cause": warning},
        "message": f"{message} Warning: {warning}." if warning else message,
        "warning": warning is not None,
    }
    _log(tally)
    return tally


def current_tallies() -> list[dict[str, Any]]:
    """This prompt's; without a server, those since the last call."""
    prompt = executing_prompt()
    tallies = [tally for key, tally in _tallies.items() if key[0] == prompt]
    if prompt is None:
        _tallies.clear()
    return tallies
