"""Reads and changes a file of what was learned, whether a named profile or Speed Up's own."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TypeVar, cast

from ....cache_backends.deciding.learned import Learned
from .folder import locked, replace_file
from .formats import StoredLearning, StoredProfile, parsed

Stored = TypeVar("Stored", StoredProfile, StoredLearning)
_parsed = lru_cache(40)(parsed)

# What could not be written stays here, so that it is not learned and paid for again and again.
unwritten: dict[Path, Learned] = {}


def content_of(path: Path) -> bytes:
    return unwritten[path].model_dump_json().encode() if path in unwritten else path.read_bytes()


def read(path: Path, empty: Stored) -> Stored:
    """Gives `empty` where there is no file. Raises a ValueError or an OSError for a bad one."""
    try:
        stored = cast(Stored, _parsed(path.read_bytes(), type(empty)))
    except (FileNotFoundError, NotADirectoryError):
        stored = empty
    # Another server may have written to the file since this one could not.
    return cast(Stored, unwritten[path]).after(stored) if path in unwritten else stored


def update(path: Path, empty: Stored, change: Callable[[Stored], Stored]) -> tuple[Stored, str]:
    """`change` gets what the file holds now, which another server may have changed.

    Returns the result, and a sentence if that is only in memory.
    """
    try:
        with locked(path.resolve().parent):  # Two servers may each have a link to one file.
            stored = change(read(path, empty))
            replace_file(path, stored.model_dump_json())
        unwritten.pop(path, None)
        return stored, ""
    except OSError as error:
        unwritten[path] = stored = change(read(path, empty))
        cause = error.strerror or error
        return stored, f"{path.name} cannot be written ({cause}), so a restart will lose this."
