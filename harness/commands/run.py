"""Run workflows on a headless ComfyUI, and collect their outputs and timings."""

import argparse
import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from ...runtime.reporting.formats import lossy_reports, warnings_of
from ..api.client import Client, Prompt
from ..api.progress import show_progress
from ..api.stages import STAGES
from ..batch.servers import Servers, hash_of
from ..batch.settling import LEARNING, settled
from ..batch.workflows import RUNS, planned, run_all
from ..console import say
from ..graphs.edits import without_lossy
from ..runner import RESULT_FILE, check_unused, check_writable, run_prompt, unused_folder, warm_up
from ..workflow import read_workflow
from .compare import add_warning_flag
from .connection import (
    add_cluster_flag,
    add_workflow_flags,
    batch_servers,
    connected,
    count,
    prepared,
)

OUTPUT_PARENT = Path("slipstream-output")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_workflow_flags(parser)
    parser.add_argument("more", nargs="*", type=Path, metavar="workflow", help="further ones")
    parser.add_argument(
        "--seeds", type=count, default=1, help="how many, counting up from the workflow's"
    )
    add_cluster_flag(parser)
    parser.add_argument("--no-cache", action="store_true", help="bypass Slipstream's cache nodes")
    parser.add_argument(
        "--warmup",
        action="store_true",
        help="run once unmeasured first, so that imports and first reads do not count",
    )
    add_warning_flag(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _prompt(
    flags: argparse.Namespace, workflow: dict[str, Any], client: Client | Servers
) -> Prompt:
    prompt = prepared(flags, workflow, client)
    return without_lossy(prompt, client.object_info) if flags.no_cache else prompt


def execute(flags: argparse.Namespace) -> int:
    return _run_many(flags) if flags.more or flags.seeds > 1 or flags.devices else _run_one(flags)


def _run_many(flags: argparse.Namespace) -> int:
    workflows = {path: read_workflow(path) for path in (flags.workflow, *flags.more)}
    folder = flags.output or unused_folder(OUTPUT_PARENT, flags.workflow.stem)
    check = (
        check_writable
        if any((folder / each).is_dir() for each in (RUNS, LEARNING))
        else check_unused
    )
    check(folder)
    with batch_servers(flags) as servers:
        prompts = {path: _prompt(flags, each, servers) for path, each in workflows.items()}
        # What one workflow has learned helps the next, so their order must not be the user's.
        for path in sorted(prompts, key=lambda path: hash_of(prompts[path])):
            prompts[path] = settled(servers, prompts[path], flags.timeout, folder / LEARNING).pinned
        runs = planned(prompts, flags.seeds, flags.timeout, flags.warmup, folder)
        say(f"{len(runs)} runs. To resume them, give --output {folder}")
        errors = run_all(servers, runs)
    finished = (run.folder for run, error in zip(runs, errors, strict=True) if not error)
    stored = (json.loads((each / RESULT_FILE).read_bytes()) for each in finished)
    warnings = Counter(warning for each in stored for warning in warnings_of(each))
    is_ok = not any(errors) and not (flags.fail_on_warning and warnings)
    if flags.json:
        results = [
            {"workflow": str(run.workflow), "seed_offset": run.seed_offset}
            | {"folder": str(run.folder.resolve()), "error": error}
            for run, error in zip(runs, errors, strict=True)
        ]
        outcome = {"ok": is_ok, "folder": str(folder.resolve()), "warnings": list(warnings)}
        print(json.dumps(outcome | {"results": results}))
    else:
        for warning, times in warnings.items():
            print(f"Warning in {times} of {len(runs)} runs: {warning}")
        print(f"{errors.count(None)} of {len(runs)} runs finished. They are in {folder / RUNS}")
    return int(not is_ok)


def _run_one(flags: argparse.Namespace) -> int:
    workflow = read_workflow(flags.workflow)
    folder = flags.output or unused_folder(OUTPUT_PARENT, flags.workflow.stem)
    check_unused(folder)
    with connected(flags) as client:
        prompt = _prompt(flags, workflow, client)
        if flags.warmup:
            warm_up(client, prompt, flags.timeout)
        result = run_prompt(client, prompt, folder, flags.timeout, partial(show_progress, prompt))
    warnings = warnings_of(result)
    is_ok = not (flags.fail_on_warning and warnings)
    if flags.json:
        outcome = {"ok": is_ok, "folder": str(folder.resolve()), "warnings": warnings}
        print(json.dumps(outcome | result))
        return int(not is_ok)
    for run in result["runs"]:
        steps = f"{len(run['steps'])} {run['unit']}s in {run['total_ms'] / 1000:.2f} s"
        cache = " ".join(report["message"] for report in lossy_reports(run)) or "No cache."
        print(f"Sampler {run['sampler_node']}: {steps} on {run['device']['name']}. {cache}")
        for report in filter(None, map(run.get, ("parallel", "learning", "fidelity"))):
            print(report["message"])
    for tally in filter(lambda tally: tally["warning"], result["encode_caches"]):
        print(tally["message"])
    stages = (f"{STAGES[stage]} {ms / 1000:.2f} s" for stage, ms in result["stages_ms"].items())
    print(", ".join(stages))
    print(f"Finished in {result['total_ms'] / 1000:.2f} s. The results are in {folder}")
    if not is_ok:
        say("Failing, because of the warnings above and --fail-on-warning.")
    return int(not is_ok)
