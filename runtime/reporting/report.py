"""The timing report: which runs it covers, and its file. docs/report-format.md describes it."""

import json
from datetime import datetime, timezone
from itertools import count
from pathlib import Path

import folder_paths
import torch
from comfy_execution.graph import DynamicPrompt

from . import journal
from .events import upstream
from .formats import NEWEST, TIMING
from .records import ComparedRunReport, RunReport, TimingReport

NOTHING_MEASURED = (
    "No timed sampler ran before this node in this queue. Either ComfyUI reused the sampler's "
    "earlier result (change the seed, or turn on always_resample in Per-Step Timing), or its "
    "MODEL does not pass through Per-Step Timing."
)


def build_report(graph: DynamicPrompt | None, node_id: str | None) -> TimingReport:
    """The runs of the samplers upstream of `node_id`, or every run where there is no graph."""
    runs, tallies = journal.current_runs(), journal.current_tallies()
    if graph is not None and node_id is not None:
        before = upstream(lambda key: graph.get_node(key) if graph.has_node(key) else None, node_id)
        runs = [run for run in runs if _lineage(graph, run["sampler_node"]) & before]
        tallies = [tally for tally in tallies if _lineage(graph, tally["node"]) & before]
    return {
        "format": TIMING,
        "version": NEWEST[TIMING],
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "prompt_id": journal.executing_prompt(),
        "torch": str(torch.__version__),
        "note": None if runs else NOTHING_MEASURED,
        "runs": [_with_measured_speedup(run, runs) for run in runs],
        "encode_caches": tallies,
    }


def _with_measured_speedup(run: RunReport, runs: list[RunReport]) -> ComparedRunReport:
    """Against an uncached run of the same job in this report, leaving out both warm-ups."""
    baselines = (other for other in runs if _job(other) == _job(run) and not other["calls_reused"])
    baseline = next((other for other in baselines if other["cache"] is None), None)
    speedup = None
    if run["cache"] is not None and baseline is not None:
        plain, cached = (r["total_ms"] - (r["warmup_ms"] or 0) for r in (baseline, run))
        speedup = round(plain / cached, 3)
    return {**run, "measured_speedup": speedup}


def _job(run: RunReport) -> tuple[object, ...]:
    sigmas = [step["sigma"] for step in run["steps"]]
    settings = {**run["settings"], "seed": None}
    return (
        run["model"],
        run["device"],
        run["parallel"] and run["parallel"].get("layout"),
        settings,
        sigmas,
        run["calls"],
        run["blocks_total"],
    )


def _lineage(graph: DynamicPrompt, node_id: str | None) -> set[str | None]:
    """A node, and the nodes that it was expanded from."""
    parent = graph.get_parent_node_id(node_id)
    return {node_id} if parent is None else {node_id} | _lineage(graph, parent)


def save_report(text: str, filename_prefix: str) -> dict[str, str]:
    """Writes a new file in the output folder, and returns how `/view` finds it."""
    output = folder_paths.get_output_directory()
    folder, name, first, subfolder, _ = folder_paths.get_save_image_path(filename_prefix, output)
    paths = (Path(folder, f"{name}_{number:05}_.json") for number in count(first))
    path = next(path for path in paths if not path.exists())
    path.write_text(text, encoding="utf-8")
    return {"filename": path.name, "subfolder": subfolder, "type": "output"}


def as_json(report: TimingReport) -> str:
    return json.dumps(report, indent=1, ensure_ascii=False)
