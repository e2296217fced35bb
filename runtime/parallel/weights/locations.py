"""Where a file is on another machine, and whether it is the same."""

import hashlib
import os
from functools import lru_cache, partial
from pathlib import Path

import comfy.cli_args

COMFYUI_FOLDER = Path(str(comfy.cli_args.__file__)).parents[1]


def portable_path(path: str) -> str:
    """Relative to ComfyUI's folder if it lies in it, since that may differ between machines."""
    file = Path(os.path.abspath(path))
    is_inside = file.is_relative_to(COMFYUI_FOLDER)
    return str(file.relative_to(COMFYUI_FOLDER) if is_inside else file)


def local_path(portable: str) -> str:
    return str(COMFYUI_FOLDER / portable)


def file_identity(path: str) -> str | None:
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    digest = _digest(path, status.st_mtime_ns, status.st_size)
    return f"{status.st_size:,} bytes with SHA-256 {digest[:16]}"


@lru_cache(32)
def _digest(path: str, *version: int) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        for chunk in iter(partial(file.read, 2**24), b""):
            digest.update(chunk)
    return digest.hexdigest()
