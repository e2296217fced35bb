"""The timing report: which runs it covers, and its file. docs/report-format.md describes it."""

import json
import re
from datetime import datetime, timezone
from itertools import count
from pathlib import Path
from typing import cast

import folder_paths
import torch
from comfy_execution.graph import DynamicPrompt

from . import journal
from .formats import NEWEST, TIMING
from .graph import Graph
from .ratios import doubt_about, sampling_ms, work_ratio
from .records import ComparedRunReport, RunReport, TimingReport

NOTHING_MEASURED = (
    "No timed sampler ran before this node in this queue. Either ComfyUI reused the sampler's "
    "earlier result (change the seed, or turn on always_resample in Per-Step Timing), or its "
    "MODEL does not pass through Per-Step Timing."
)


def build_report(prompt: DynamicPrompt | None, node_id: str | None) -> TimingReport:
    """Reports the runs of the samplers upstream of `node_id`, or every run if there is no graph."""
    runs, tallies = journal.current_runs(), journal.current_tallies()
    if prompt is not None and node_id is not None:
        graph = Graph(prompt)
        before = set(graph.upstream(node_id))
        runs = [run for run in runs if graph.lineage(run["sampler_node"]) & before]
        tallies = [tally for tally in tallies if graph.lineage(tally["node"]) & before]
    return {
        "format": TIMING,
        "version": NEWEST[TIMING],
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "prompt_id": journal.executing_prompt(),
        "torch": str(torch.__version__),
        "note": None if runs else NOTHING_MEASURED,
        "runs": [with_measured_speedup(run, runs) for run in runs],
        "encode_caches": tallies,
    }


def with_measured_speedup(run: RunReport, runs: list[RunReport]) -> ComparedRunReport:
    """Adds the speed-up over an uncached run of the same job, leaving out both warm-ups.

    Without such a run, the speed-up is the one that Measure Fidelity found, if any.
    """
    plain = (other for other in runs if not (other["calls_reused"] or other["lossy"]))
    baseline = next((other for other in plain if _job(other) == _job(run)), None)
    fidelity = cast(dict[str, dict[str, float]], run).get("fidelity", {})
    speedup = None if fidelity.get("baseline_reused") else fidelity.get("speedup")
    if run["lossy"] and baseline is not None:
        speedup = round(sampling_ms(baseline) / sampling_ms(run), 3)
    doubt = doubt_about(speedup, work_ratio([run])) if speedup else None
    return {**run, "measured_speedup": speedup, "doubt": doubt}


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


def _with_dates(prefix: str) -> str:
    """Expands %date:yyyy-MM-dd%, which the page does only for ComfyUI's own save nodes."""
    now = datetime.now()
    values = {"y": now.year, "M": now.month, "d": now.day}
    values |= {"h": now.hour, "m": now.minute, "s": now.second}

    def number(letters: re.Match[str]) -> str:
        value = values[letters[0][0]]
        return str(value % 100 if letters[0] == "yy" else value).zfill(len(letters[0]))

    return re.sub(
        r"%date:([^%]*)%",
        lambda date: re.sub(r"yyyy|yy|MM?|dd?|hh?|mm?|ss?", number, date[1]),
        prefix,
    )


def save_report(text: str, filename_prefix: str) -> dict[str, str]:
    """Writes a new file in the output folder, and returns how `/view` finds it."""
    output = folder_paths.get_output_directory()
    prefix = _with_dates(filename_prefix)
    folder, name, first, subfolder, _ = folder_paths.get_save_image_path(prefix, output)
    paths = (Path(folder, f"{name}_{number:05}_.json") for number in count(first))
    path = next(path for path in paths if not path.exists())
    path.write_text(text, encoding="utf-8")
    return {"filename": path.name, "subfolder": subfolder, "type": "output"}


def as_json(report: TimingReport) -> str:
    return json.dumps(report, indent=1, ensure_ascii=False)
