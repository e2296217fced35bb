"""Run a workflow on a headless ComfyUI, and collect its outputs and timings."""

import argparse
import json
from functools import partial
from pathlib import Path

from ..api.progress import show_progress
from ..api.stages import STAGES
from ..graphs.edits import CACHE_NODES, bypassed
from ..runner import check_unused, run_prompt, unused_folder, warm_up
from ..workflow import read_workflow
from .connection import add_workflow_flags, connected, prepared

OUTPUT_PARENT = Path("slipstream-output")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_workflow_flags(parser)
    parser.add_argument("--no-cache", action="store_true", help="bypass Slipstream's cache nodes")
    parser.add_argument(
        "--warmup",
        action="store_true",
        help="run once unmeasured first, so that imports and first reads do not count",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def execute(flags: argparse.Namespace) -> int:
    workflow = read_workflow(flags.workflow)
    folder = flags.output or unused_folder(OUTPUT_PARENT, flags.workflow.stem)
    check_unused(folder)
    with connected(flags) as client:
        prompt = prepared(flags, workflow, client)
        if flags.no_cache:
            prompt = bypassed(prompt, CACHE_NODES)
        if flags.warmup:
            warm_up(client, prompt, flags.timeout)
        result = run_prompt(client, prompt, folder, flags.timeout, partial(show_progress, prompt))
    if flags.json:
        print(json.dumps({"ok": True, "folder": str(folder.resolve()), **result}))
        return 0
    for run in result["runs"]:
        steps = f"{len(run['steps'])} {run['unit']}s in {run['total_ms'] / 1000:.2f} s"
        cache = run["cache"]["message"] if run["cache"] else "No cache."
        print(f"Sampler {run['sampler_node']}: {steps} on {run['device']['name']}. {cache}")
        for report in filter(None, map(run.get, ("parallel", "learning", "fidelity"))):
            print(report["message"])
    stages = (f"{STAGES[stage]} {ms / 1000:.2f} s" for stage, ms in result["stages_ms"].items())
    print(", ".join(stages))
    print(f"Finished in {result['total_ms'] / 1000:.2f} s. The results are in {folder}")
    return 0
