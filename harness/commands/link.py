"""Link this installed package into a ComfyUI's custom_nodes."""

import argparse
import os
from pathlib import Path

from ..errors import HarnessError
from ..host import PACK_ROOT, find_host
from ..links import installed_pack, link_folder


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("comfyui", type=Path, help="the folder that holds ComfyUI's main.py")


def execute(flags: argparse.Namespace) -> int:
    host = find_host(flags.comfyui)
    link, present = host.root / "custom_nodes" / "slipstream", installed_pack(host.root)
    if present is not None and present.resolve() == PACK_ROOT:
        print(f"{present} is this copy already.")
        return 0
    if present is not None or os.path.lexists(link):
        raise HarnessError(
            f"{present or link} is in the way. Remove it first; nothing was changed."
        )
    if cause := link_folder(PACK_ROOT, link):
        print(f"No link can be made there ({cause.strerror}), so {link} is a copy.")
        print("After an update, delete it and run this again. Restart ComfyUI to load the nodes.")
    else:
        print(f"Linked {link} to {PACK_ROOT}. Restart ComfyUI to load the nodes.")
    print("The Python that runs ComfyUI needs cache-dit, cachetools, gguf and xxhash.")
    return 0
