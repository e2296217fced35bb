"""Carries finished runs, and the encode caches' tallies, to the log and to Timing Report.

A patch node has returned before sampling starts, and ComfyUI keeps its result across queues, so
runs are filed here under the prompt that made them. Only the newest prompt's are kept.
"""

import logging

from comfy_execution.utils import get_executing_context

from .records import EncodeTally, MethodReport, RunReport

RUNS_KEPT_WITHOUT_SERVER = 64

logger = logging.getLogger("slipstream")
_runs: list[RunReport] = []
_tallies: dict[tuple[str | None, str | None, str], EncodeTally] = {}  # by prompt, node, encoder


def executing_node() -> str | None:
    return getattr(get_executing_context(), "node_id", None)


def executing_prompt() -> str | None:
    return getattr(get_executing_context(), "prompt_id", None)


def log(report: MethodReport) -> None:
    level = logging.WARNING if report["warning"] else logging.INFO
    logger.log(level, "Slipstream %s", report["message"])


def add_run(run: RunReport) -> None:
    _runs[:] = [*(earlier for earlier in _runs if earlier["prompt_id"] == run["prompt_id"]), run]
    if run["prompt_id"] is None:
        del _runs[:-RUNS_KEPT_WITHOUT_SERVER]


def runs_of(prompt: str | None) -> list[RunReport]:
    return [run for run in _runs if run["prompt_id"] == prompt]


def current_runs() -> list[RunReport]:
    """Returns this prompt's runs or, without a server, those since the last call."""
    prompt = executing_prompt()
    runs = runs_of(prompt)
    if prompt is None:
        _runs.clear()
    return runs


def tally_of(node: str | None, encoder: str) -> EncodeTally | None:
    return _tallies.get((executing_prompt(), node, encoder))


def set_tally(tally: EncodeTally) -> None:
    prompt = executing_prompt()
    for key in [key for key in _tallies if key[0] != prompt]:
        del _tallies[key]
    _tallies[prompt, tally["node"], tally["encoder"]] = tally


def current_tallies() -> list[EncodeTally]:
    """Returns this prompt's tallies or, without a server, those since the last call."""
    prompt = executing_prompt()
    tallies = [tally for key, tally in _tallies.items() if key[0] == prompt]
    if prompt is None:
        _tallies.clear()
    return tallies
