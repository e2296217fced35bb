"""Where a file is on another machine."""

import os
from pathlib import Path

import comfy.cli_args

COMFYUI_FOLDER = Path(str(comfy.cli_args.__file__)).parents[1]


def portable_path(path: str) -> str:
    """Makes a path inside ComfyUI's folder relative to it, since machines may differ in that."""
    file = Path(os.path.abspath(path))
    is_inside = file.is_relative_to(COMFYUI_FOLDER)
    return str(file.relative_to(COMFYUI_FOLDER) if is_inside else file)


def local_path(portable: str) -> str:
    return str(COMFYUI_FOLDER / portable)
