"""Putting the pack into a `custom_nodes` folder. ComfyUI finds packs nowhere else."""

import sys
from pathlib import Path


def link_folder(target: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        import _winapi

        _winapi.CreateJunction(str(target), str(link))  # a symlink would need admin rights
    else:
        link.symlink_to(target, target_is_directory=True)


def installed_pack(comfyui: Path) -> Path | None:
    """Finds the enabled copy of Slipstream in this ComfyUI, whatever its folder is called."""
    packs = (path.parents[1] for path in comfyui.glob("custom_nodes/*/cache_backends/teacache.py"))
    return next((pack for pack in packs if pack.suffix != ".disabled"), None)
