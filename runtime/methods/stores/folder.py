"""ComfyUI's models/slipstream folder, which holds calibrations and all that is learned."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import folder_paths

FOLDER = "slipstream"
LOCK_SECONDS, TRIES = 10, 10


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
    """Writes the whole file or nothing, wherever links lead. The folder must be `locked`."""
    path = path.resolve()
    partial = path.with_name(f".{path.stem}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        has_other_names = path.exists() and path.stat().st_nlink > 1
        if has_other_names or not _is_moved(partial, path):
            with path.open("r+b") as kept:  # The copy beside it has shown that there is room.
                kept.truncate(kept.write(partial.read_bytes()))
    finally:
        partial.unlink(missing_ok=True)


def _is_moved(source: Path, target: Path) -> bool:
    """Windows replaces no file that another program has open, though it may let us write to it."""
    for _ in range(TRIES):
        with suppress(PermissionError):
            source.replace(target)
            return True
        time.sleep(0.1)  # A virus scanner soon lets go.
    return False
