"""Run the FLUX and Wan workflows on the demo models, uncached and cached."""

import argparse
from dataclasses import replace
from pathlib import Path

from ..demo.comparison import WORKFLOWS, compare_workflow, table
from ..demo.picture import side_by_side
from ..demo.swap import DEMO_SERVER, require_demo_models
from ..host import find_host
from ..progress import say
from ..runner import check_unused, unused_folder
from ..server import running_server
from .connection import add_host_flags, count
from .run import OUTPUT_PARENT


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_host_flags(parser)
    add = parser.add_argument
    add("--output", type=Path, metavar="DIR", help="default: a new folder in slipstream-output")
    add("--rounds", type=count, default=5, help="runs of each side (default: %(default)s)")
    add("--gpu", action="store_true", help="sample on the GPU instead of the CPU")


def execute(flags: argparse.Namespace) -> int:
    folder = flags.output or unused_folder(OUTPUT_PARENT, "demo")
    check_unused(folder)
    require_demo_models()
    host = find_host(flags.comfyui, flags.python)
    say(f"Starting ComfyUI from {host.root}")
    comparisons = []
    with running_server(host, replace(DEMO_SERVER, cpu=not flags.gpu)) as server:
        for name in WORKFLOWS:
            say(f"Running workflows/{name}.json uncached and cached")
            comparisons.append(compare_workflow(server.client, name, folder / name, flags.rounds))
    text = table(comparisons, flags.rounds)
    (folder / "results.md").write_text(text + "\n", encoding="utf-8")
    side_by_side(comparisons).save(folder / "side_by_side.png")
    print(f"\n{text}\n\nThe pictures are in {folder / 'side_by_side.png'}")
    return 0
