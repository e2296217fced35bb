"""Run workflows on a headless ComfyUI, and collect their outputs and timings."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...nodes.wiring import Wiring
from ...runtime.options import CARRIED, PINNED
from ...runtime.reporting.formats import lossy_reports, warnings_of
from ...runtime.reporting.ratios import work_of
from ..api.messages import node_label
from ..api.progress import show_progress
from ..api.stages import STAGES
from ..batch.cases import Cases, prompts_for, read_cases
from ..batch.servers import OneServer, Servers, hash_of
from ..batch.settling import LEARNING, Settled, settled
from ..batch.workflows import RUNS, planned, run_all
from ..compare.results import read_result
from ..console import say
from ..graphs.conversion import Json
from ..graphs.edits import without_lossy
from ..graphs.speeding_up import with_value
from ..runner import RESULT_FILE, check_unused, check_writable, run_prompt, unused_folder, warm_up
from ..workflow import read_workflow, write_workflow
from .compare import add_warning_flag
from .connection import (
    add_cases_flag,
    add_cluster_flag,
    add_speed_up_flag,
    add_workflow_flags,
    as_asked,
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
    add_cases_flag(parser)
    add_cluster_flag(parser)
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--no-cache", action="store_true", help="bypass Slipstream's cache nodes")
    add_speed_up_flag(either)
    parser.add_argument(
        "--warmup",
        action="store_true",
        help="run once unmeasured first, so that imports and first reads do not count",
    )
    add_warning_flag(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


@dataclass(frozen=True)
class Ready:
    learning: Settled
    unwatched: list[str]  # The totals leave out the samplers of these names.
    carried: Path | None = None  # This and the next hold the sped-up workflow.
    pinned: Path | None = None


def _ready(
    flags: argparse.Namespace,
    path: Path,
    workflow: Json,
    cases: Cases,
    servers: Servers,
    folder: Path,
    learns: bool,
) -> Ready:
    info = servers.object_info
    prompt = prepared(flags, workflow := as_asked(flags, workflow, info), servers)
    prompt = without_lossy(prompt, info) if flags.no_cache else prompt
    learning = Settled(prompts_for(prompt, cases, info))
    if learns:
        learning = settled(servers, learning.prompts, flags.timeout, folder / LEARNING)
    unwatched = [node_label(key, prompt) for key in Wiring(prompt, info).unwatched()]
    if flags.speed_up is None:
        return Ready(learning, unwatched)
    # Two workflows of a batch may have one name.
    stem = f"{path.stem[:60]}-{hash_of(prompt)}" if flags.more else path.stem[:60]
    folder.mkdir(parents=True, exist_ok=True)

    def written(ending: str, plan: str) -> Path:
        own = with_value(workflow, info, "plan", plan) if plan else workflow
        write_workflow(file := (folder / f"{stem}-{ending}.json").resolve(), own)
        return file

    pin = learning.plan.replace(CARRIED, PINNED)
    pinned = written("pinned", pin) if learning.is_whole else None
    return Ready(learning, unwatched, written("sped-up", learning.plan), pinned)


def _summary(results: list[Json], ready: list[Ready]) -> tuple[Json, list[str]]:
    """Returns what all the runs did and wrote, as fields and in words."""
    folders = (folder for each in ready for folder in each.learning.folders)
    learning = [run for folder in folders for run in read_result(folder).runs]
    work = work_of([run for result in results for run in result["runs"]])
    plain_runs = sum(
        run["calls"] for run in learning if run.get("fidelity") and run["calls_reused"]
    )
    work["learning"] = work_of(learning)["done"] + plain_runs
    left_out, lines = list({name: 0 for each in ready for name in each.unwatched}), []
    if work["plain"]:
        total = "Work: {done:g} of {plain} model calls, {ratio:.2f}x less than plain."
        lines.append(total.format(**work))
        if left_out:
            lines.append(f"That leaves out {', '.join(left_out)}, which Slipstream does not see.")
    if learning:
        lines.append(f"Speed Up's learning took {work['learning']:g} more.")
    lines += (line for each in ready for line in _about_files(each))
    files = {
        "sped_up": [str(each.carried) for each in ready if each.carried],
        "pinned": [str(each.pinned) for each in ready if each.pinned],
    }
    return {"work": work | {"left_out": left_out}, **files}, lines


def _about_files(ready: Ready) -> Iterator[str]:
    last = ready.learning.last
    later, plain = (
        sum(each[f"{kind}_evaluations"] for each in last) for kind in ("later", "plain")
    )
    if ready.carried:
        yield f"The sped-up workflow is {ready.carried}"
    if ready.carried and later:
        yield (
            f"It starts at about {plain / later:.1f}x less work, spends some of that on checks, "
            "and adapts to other settings."
        )
    if ready.pinned:
        yield f"The pinned one is {ready.pinned}"
        yield f"It stays at {plain / later:.1f}x, never checks, and refuses other settings."
    elif ready.carried and ready.learning.plan:
        yield "There is no pinned one, since not every sampler or setting ran while it learned."


def execute(flags: argparse.Namespace) -> int:
    is_batch = flags.more or flags.seeds > 1 or flags.devices or flags.cases
    return _run_many(flags) if is_batch else _run_one(flags)


def _run_many(flags: argparse.Namespace) -> int:
    workflows = {path: read_workflow(path) for path in (flags.workflow, *flags.more)}
    cases = read_cases(flags.cases)
    folder = flags.output or unused_folder(OUTPUT_PARENT, flags.workflow.stem)
    check = (
        check_writable
        if any((folder / each).is_dir() for each in (RUNS, LEARNING))
        else check_unused
    )
    check(folder)
    with batch_servers(flags) as servers:
        # What one workflow has learned helps the next, so their order must not be the user's.
        order = sorted(workflows, key=lambda path: hash_of(workflows[path]))
        ready = {
            path: _ready(flags, path, workflows[path], cases, servers, folder, True)
            for path in order
        }
        prompts = {path: ready[path].learning.prompts for path in workflows}
        runs = planned(prompts, flags.seeds, flags.timeout, flags.warmup, folder)
        say(f"{len(runs)} runs. To resume them, give --output {folder}")
        errors = run_all(servers, runs)
    finished = (run.folder for run, error in zip(runs, errors, strict=True) if not error)
    stored = [json.loads((each / RESULT_FILE).read_bytes()) for each in finished]
    warnings = Counter(warning for each in stored for warning in warnings_of(each))
    warnings.update(warning for each in ready.values() for warning in each.learning.warnings)
    fields, lines = _summary(stored, list(ready.values()))
    is_ok = not any(errors) and not (flags.fail_on_warning and warnings)
    if flags.json:
        results = [
            {"workflow": str(run.workflow), "case": run.case, "seed_offset": run.seed_offset}
            | {"folder": str(run.folder.resolve()), "error": error}
            for run, error in zip(runs, errors, strict=True)
        ]
        outcome = {"ok": is_ok, "folder": str(folder.resolve()), "warnings": list(warnings)}
        print(json.dumps(outcome | fields | {"results": results}))
    else:
        for warning, times in warnings.items():
            print(f"Warning in {times} of {len(runs)} runs: {warning}")
        print(
            *lines,
            f"{errors.count(None)} of {len(runs)} runs finished. They are in {folder / RUNS}",
            sep="\n",
        )
    return int(not is_ok)


def _run_one(flags: argparse.Namespace) -> int:
    workflow = read_workflow(flags.workflow)
    folder = flags.output or unused_folder(OUTPUT_PARENT, flags.workflow.stem)
    check_unused(folder)
    with connected(flags) as client:
        learns = flags.speed_up is not None
        servers, cases = OneServer(client), read_cases(None)
        ready = _ready(flags, flags.workflow, workflow, cases, servers, folder, learns)
        (prompt,) = ready.learning.prompts
        if flags.warmup:
            warm_up(client, prompt, flags.timeout)
        progress = partial(show_progress, prompt)
        result = run_prompt(client, prompt, folder, flags.timeout, progress, may_hold_files=True)
    warnings, (fields, lines) = (
        [*warnings_of(result), *ready.learning.warnings],
        _summary([result], [ready]),
    )
    is_ok = not (flags.fail_on_warning and warnings)
    if flags.json:
        outcome = {"ok": is_ok, "folder": str(folder.resolve()), "warnings": warnings}
        print(json.dumps(outcome | fields | result))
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
    print(*ready.learning.warnings, ", ".join(stages), *lines, sep="\n")
    print(f"Finished in {result['total_ms'] / 1000:.2f} s. The results are in {folder}")
    if not is_ok:
        say("Failing, because of the warnings above and --fail-on-warning.")
    return int(not is_ok)
