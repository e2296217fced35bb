"""Run Speed Up on real weights beside its rivals, and the block caches on the demo models."""

import argparse
from dataclasses import replace
from pathlib import Path

from ..console import say
from ..demo.comparison import REAL_CASES, TINY_CASES, compare_case, table
from ..demo.picture import side_by_side
from ..demo.swap import DEMO_SERVER, require_demo_models, with_pretrained_weights
from ..errors import HarnessError
from ..host import find_host
from ..runner import check_unused, unused_folder
from ..server import running_server
from .connection import add_host_flags, count
from .run import OUTPUT_PARENT


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_host_flags(parser)
    add = parser.add_argument
    add("--output", type=Path, metavar="DIR", help="default: a new folder in slipstream-output")
    add("--rounds", type=count, default=3, help="runs of each tiny side (default: %(default)s)")
    add("--gpu", action="store_true", help="sample on the GPU instead of the CPU")


def execute(flags: argparse.Namespace) -> int:
    folder = flags.output or unused_folder(OUTPUT_PARENT, "demo")
    check_unused(folder)
    require_demo_models()
    host = find_host(flags.comfyui, flags.python)
    # On a busy machine, threads that wait for each other are many times slower than one.
    options, cases, notes = replace(DEMO_SERVER, cpu=not flags.gpu, threads=1), TINY_CASES, []
    try:
        options, cases = with_pretrained_weights(options), REAL_CASES + TINY_CASES
    except HarnessError as error:
        notes.append(f"{error}\nSo only the tiny demo models were run.")
        say(f"{error}\nGoing on with the tiny demo models.")
    say(f"Starting ComfyUI from {host.root}")
    comparisons = []
    with running_server(host, options) as server:
        for index, case in enumerate(cases, 1):
            say(f"[{index}/{len(cases)}] {case}")
            comparisons.append(compare_case(server.client, case, folder / case.name, flags.rounds))
    text = "\n\n".join([table(comparisons, flags.rounds), *notes])
    (folder / "results.md").write_text(text + "\n", encoding="utf-8")
    side_by_side(comparisons).save(folder / "side_by_side.png")
    print(f"\n{text}\n\nThe pictures are in {folder / 'side_by_side.png'}")
    return 0
