"""Run a workflow without its caches and with them, and fail if it misses a gate."""

import argparse
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from ...nodes.wiring import SPEED_UP, Json, Wiring
from ..api.client import Client, Prompt
from ..api.progress import show_progress
from ..batch.cases import prompts_for, read_cases
from ..batch.servers import OneServer
from ..batch.settling import LEARNING, MEASURE, settled
from ..compare.comparison import Comparison, Gates
from ..compare.results import Result, joined, read_result
from ..console import say
from ..errors import HarnessError
from ..graphs.edits import bypassed, classes_with
from ..graphs.values import reseeded
from ..runner import check_unused, run_prompt, unused_folder, warm_up
from ..workflow import read_workflow
from .compare import add_gate_flags, gates_of, judge
from .connection import (
    add_cases_flag,
    add_speed_up_flag,
    add_workflow_flags,
    as_asked,
    connected,
    count,
    prepared,
)
from .run import OUTPUT_PARENT

TIMING = "SlipstreamStepTiming"
NO_GATE = (
    "Give --min-speedup, --min-less-work, --min-psnr, --require-skips or --fail-on-warning, or "
    "--seeds or --cases for a workflow with Speed Up, or nothing can fail."
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_workflow_flags(parser)
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="FILE",
        help="the workflow to compare with (default: the same one, with its caches bypassed)",
    )
    add_speed_up_flag(parser)
    parser.add_argument(
        "--seeds", type=count, default=1, help="how many, counting up from the workflow's"
    )
    add_cases_flag(parser)
    add_gate_flags(parser)
    parser.add_argument("--json", action="store_true", help="print the verdict as JSON")


def _plain(prompt: Prompt, client: Client) -> Prompt:
    """Puts Per-Step Timing in each cache's place, so that both sides can leave out the warm-up."""
    lossy = classes_with(client.object_info, "lossy")
    return {
        key: {"class_type": TIMING, "inputs": {"model": node["inputs"].get("model")}}
        if node["class_type"] in lossy
        else node
        for key, node in prompt.items()
    }


def _promise(prompt: Prompt) -> float | None:
    asked = (
        node["inputs"].get("fidelity") for node in prompt.values() if node["class_type"] == SPEED_UP
    )
    return min((each for each in asked if isinstance(each, int | float)), default=None)


def execute(flags: argparse.Namespace) -> int:
    gates, cases = gates_of(flags), read_cases(flags.cases)
    has_several = flags.seeds * len(cases) > 1
    if gates == Gates() and not has_several:
        raise HarnessError(NO_GATE)
    workflow = read_workflow(flags.workflow)
    other = read_workflow(flags.baseline) if flags.baseline else None
    folder = flags.output or unused_folder(OUTPUT_PARENT, f"{flags.workflow.stem}-check")
    check_unused(folder)
    with connected(flags) as client:

        def prompts_of(own: Json) -> list[Prompt]:
            """Measure Fidelity would sample twice on one side only."""
            prompt = bypassed(prepared(flags, own, client), [MEASURE])
            return prompts_for(prompt, cases, client.object_info)

        new = prompts_of(as_asked(flags, workflow, client.object_info))
        fidelity = _promise(new[0])
        gates = replace(gates, promised=fidelity if has_several else None, fidelity=fidelity)
        if gates == Gates():
            raise HarnessError(NO_GATE)
        reseeded(new[0], flags.seeds - 1)  # It fails now, rather than after a run.
        learning = settled(OneServer(client), new, flags.timeout, folder / LEARNING)
        new = learning.prompts
        base = prompts_of(other) if other else [_plain(each, client) for each in new]
        if base == new:
            raise HarnessError(
                "The baseline is the same workflow. Add a cache, or give --speed-up or --baseline."
            )
        warm_up(client, new[0], flags.timeout)
        results: dict[str, list[Result]] = {"base": [], "new": []}
        pairs = product(zip(base, new, strict=True), range(flags.seeds))
        for number, (pair, offset) in enumerate(pairs, 1):
            for side, prompt in zip(results, pair, strict=True):
                say(f"Running {(name := f'{side}-{number}' if number > 1 else side)}")
                progress = partial(show_progress, prompt := reseeded(prompt, offset))
                run_prompt(client, prompt, folder / name, flags.timeout, progress)
                results[side].append(read_result(folder / name))
        left_out = Wiring(new[0], client.object_info).unwatched()
    before, after = map(joined, results.values())
    after = replace(after, warnings=[*after.warnings, *learning.warnings])
    for warning in learning.warnings:
        say(f"Warning: {warning}")
    comparison = Comparison(before, after, left_out)
    return judge(comparison, gates, folder / "comparison.html", flags.json)
