"""Run a workflow without its caches and with them, and fail if it misses a gate."""

import argparse
from functools import partial
from pathlib import Path

from ..api.client import Client, Prompt
from ..api.progress import show_progress
from ..batch.servers import OneServer
from ..batch.settling import LEARNING, settled
from ..compare.comparison import Comparison, Gates
from ..compare.results import read_result
from ..console import say
from ..errors import HarnessError
from ..graphs.edits import bypassed, classes_with
from ..runner import check_unused, run_prompt, unused_folder, warm_up
from ..workflow import read_workflow
from .compare import add_gate_flags, gates_of, judge
from .connection import add_workflow_flags, connected, prepared
from .run import OUTPUT_PARENT

MEASURE, TIMING = "SlipstreamMeasureFidelity", "SlipstreamStepTiming"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_workflow_flags(parser)
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="FILE",
        help="the workflow to compare with (default: the same one, with its caches bypassed)",
    )
    add_gate_flags(parser)


def _plain(prompt: Prompt, client: Client) -> Prompt:
    """Puts Per-Step Timing in each cache's place, so that both sides can leave out the warm-up."""
    lossy = classes_with(client.object_info, "lossy")
    return {
        key: {"class_type": TIMING, "inputs": {"model": node["inputs"].get("model")}}
        if node["class_type"] in lossy
        else node
        for key, node in prompt.items()
    }


def execute(flags: argparse.Namespace) -> int:
    if gates_of(flags) == Gates():
        raise HarnessError(
            "Give --min-speedup, --min-psnr, --require-skips or --fail-on-warning, or nothing can "
            "fail."
        )
    workflow = read_workflow(flags.workflow)
    other = read_workflow(flags.baseline) if flags.baseline else None
    folder = flags.output or unused_folder(OUTPUT_PARENT, f"{flags.workflow.stem}-check")
    check_unused(folder)
    with connected(flags) as client:
        # Measure Fidelity would sample twice on one side only.
        new = bypassed(prepared(flags, workflow, client), [MEASURE])
        new = settled(OneServer(client), new, flags.timeout, folder / LEARNING).pinned
        base = bypassed(prepared(flags, other, client), [MEASURE]) if other else _plain(new, client)
        if base == new:
            raise HarnessError(
                "The baseline is the same workflow. Add a cache, or give --baseline."
            )
        warm_up(client, new, flags.timeout)
        for side, prompt in (("base", base), ("new", new)):
            say(f"Running {side}")
            run_prompt(client, prompt, folder / side, flags.timeout, partial(show_progress, prompt))
    comparison = Comparison(read_result(folder / "base"), read_result(folder / "new"))
    return judge(comparison, gates_of(flags), folder / "comparison.html")
