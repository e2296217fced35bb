"""ComfyUI's models/slipstream folder, which holds calibrations, profiles and lessons."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import folder_paths

FOLDER = "slipstream"
LOCK_SECONDS = 60


def folders() -> list[Path]:
    """Returns those that extra_model_paths.yaml adds, and then ComfyUI's own."""
    folder_paths.add_model_folder_path(FOLDER, os.path.join(folder_paths.models_dir, FOLDER))
    return list(map(Path, folder_paths.get_folder_paths(FOLDER)))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other servers from changing the folder's files meanwhile."""
    from filelock import FileLock  # torch requires it.

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".profiles.lock", timeout=LOCK_SECONDS):
        yield


def replace_file(path: Path, text: str) -> None:
    """Writes the whole file or nothing. The folder must be `locked`."""
    partial = path.with_name(".profile.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
