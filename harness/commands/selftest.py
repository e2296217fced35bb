"""Try every node on this machine's own device, and write a page for a bug report."""

import argparse
import logging
from pathlib import Path

from ..host import find_host


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--comfyui", type=Path, metavar="DIR", help="your ComfyUI; run this with its Python")
    add("--cpu", action="store_true", help="sample on the CPU even where there is a GPU")
    default = Path("slipstream-selftest.md")
    add("--output", type=Path, default=default, metavar="FILE", help="default: %(default)s")


def execute(flags: argparse.Namespace) -> int:
    from ..library import import_comfyui

    import_comfyui(find_host(flags.comfyui).root, flags.cpu)
    import comfy.model_management

    from ..demo.sampling import temporary_folders
    from ..selftest import nodes, page, speed

    logging.getLogger("slipstream").setLevel(logging.ERROR)
    with temporary_folders() as scratch:
        checks = nodes.NodeChecks(scratch)
        parts = {
            **checks.parts(),
            "Speed on real weights (google/ddpm-cifar10-32)": speed.on_real_weights,
            "Speed on a full-size FLUX with random weights": speed.on_full_size_flux,
            **checks.worker_parts(),  # They come last, because workers take VRAM.
        }
        passed = page.run_parts(parts, comfy.model_management.get_torch_device(), flags.output)
    print(f"{flags.output.read_text(encoding='utf-8')}\nThis page is in {flags.output}")
    return int(not passed)
