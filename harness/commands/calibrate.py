"""Fit a TeaCache polynomial for a workflow's model, from uncached runs."""

import argparse
import json
import re
from functools import partial
from typing import Any

from ..api.progress import show_progress
from ..console import say
from ..graphs.values import reseeded
from ..runner import check_unused, run_prompt, unused_folder
from ..tune.calibration import MEASURING, fit
from ..tune.variants import NODES, before_samplers, timed, uncached
from ..workflow import read_workflow
from .connection import add_workflow_flags, connected, count, prepared
from .run import OUTPUT_PARENT


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_workflow_flags(parser)
    parser.add_argument("--seeds", type=count, default=3, help="how many runs (default: 3)")


def execute(flags: argparse.Namespace) -> int:
    workflow = read_workflow(flags.workflow)
    folder = flags.output or unused_folder(OUTPUT_PARENT, f"{flags.workflow.stem}-calibration")
    check_unused(folder)
    by_sampler: dict[str, list[dict[str, Any]]] = {}  # Wan 2.2's experts each get their own
    with connected(flags) as client:
        info = client.object_info
        plain = uncached(prepared(flags, workflow, client), client.object_info)
        measuring = timed(before_samplers(plain, NODES["TeaCache"], MEASURING, info), info)
        for offset in range(flags.seeds):
            say(f"Run {offset + 1} of {flags.seeds}")
            prompt = reseeded(measuring, offset)
            progress, own = partial(show_progress, prompt), folder / f"run-{offset + 1}"
            result = run_prompt(client, prompt, own, flags.timeout, progress, every_node=False)
            for run in result["runs"]:
                by_sampler.setdefault(run["sampler_node"], []).append(run)
    for sampler, runs in by_sampler.items():
        calibration = fit(runs)
        model = (calibration["model_file"] or calibration["family"]).removesuffix(".safetensors")
        path = folder / re.sub(r"[^\w.-]", "_", f"{model}-sampler-{sampler}.json")
        path.write_text(json.dumps(calibration, indent=1), encoding="utf-8")
        print(f"{path}: {calibration['points']} points, error {calibration['relative_error']:.0%}")
    print(
        "Put a file in ComfyUI's models/slipstream, and choose it as Apply TeaCache's calibration."
    )
    return 0
