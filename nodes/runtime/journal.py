"""Carries finished runs from a sampler to the log and to Timing Report.

A patch node has returned before sampling starts, and ComfyUI keeps its result across queues, so
runs are filed here under the prompt that made them. Only the newest prompt's are kept.
"""

import logging
from typing import Any

from comfy_execution.utils import get_executing_context

RUNS_KEPT_WITHOUT_SERVER = 64

logger = logging.getLogger("slipstream")
_runs: list[dict[str, Any]] = []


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
        idle = part is run["cache"] and not run["calls_reused"]
        level = logging.WARNING if idle or "Warning:" in part["message"] else logging.INFO
        logger.log(level, "Slipstream %s", part["message"])


def current_runs() -> list[dict[str, Any]]:
    """This prompt's runs; without a server, those since the last call."""
    prompt = executing_prompt()
    runs = [run for run in _runs if run["prompt_id"] == prompt]
    if prompt is None:
        _runs.clear()
    return runs
