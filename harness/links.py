"""Putting the pack into a `custom_nodes` folder. ComfyUI finds packs nowhere else."""

import shutil
import sys
from pathlib import Path

NOT_COPIED = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "slipstream-output")


def link_folder(target: Path, link: Path) -> OSError | None:
    """Where no link can be made, as on exFAT or a share, it copies and returns the cause."""
    link.parent.mkdir(parents=True, exist_ok=True)
    try:
        if sys.platform == "win32":
            import _winapi

            _winapi.CreateJunction(str(target), str(link))  # a symlink would need admin rights
        else:
            link.symlink_to(target, target_is_directory=True)
    except FileExistsError:
        raise
    except OSError as cause:
        copy_folder(target, link)
        return cause
    return None


def copy_folder(source: Path, target: Path) -> None:
    """A junction that failed has left an empty folder at `target`."""
    # Wine lacks the system call behind the default, `copy2`.
    shutil.copytree(
        source, target, ignore=NOT_COPIED, copy_function=shutil.copy, dirs_exist_ok=True
    )


def installed_pack(comfyui: Path) -> Path | None:
    """Finds the enabled copy of Slipstream in this ComfyUI, whatever its folder is called."""
    packs = (path.parents[1] for path in comfyui.glob("custom_nodes/*/cache_backends/teacache.py"))
    return next((pack for pack in packs if pack.suffix != ".disabled"), None)
