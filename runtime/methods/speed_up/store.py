"""Speed Up's lessons, in a file for each model under models/slipstream/speed_up."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from ....cache_backends.speed_up.lesson import Lesson
from ...reporting.formats import LESSONS, NEWEST, StoredLessons, read_typed
from ..folder import FOLDER, folders, locked, replace_file
from .identity import Weights, are_alike

MOST_MODELS, MOST_LESSONS = 32, 16  # Beyond these, the ones that were learned first go.


def _folder() -> Path:
    return folders()[0] / "speed_up"


def _read(path: Path) -> StoredLessons:
    try:
        return _parsed(path.read_bytes())
    except (ValueError, OSError) as error:
        raise ValueError(
            f"models/{FOLDER}/speed_up/{path.name} cannot be read ({error}), and was left as it is"
        ) from error


@lru_cache(MOST_MODELS)
def _parsed(content: bytes) -> StoredLessons:
    return read_typed(content, LESSONS, StoredLessons)


def _files_of(weights: Weights, faults: list[str]) -> Iterator[tuple[Path, StoredLessons]]:
    for path in sorted(_folder().glob("*.json")):
        try:
            if are_alike((stored := _read(path)).weights, weights):
                yield path, stored
        except ValueError as fault:  # It may be another model's, which must not stop this one.
            faults.append(str(fault))


def lessons_of(weights: Weights, faults: list[str]) -> tuple[Lesson, ...]:
    """Adds a sentence to `faults` for each file that cannot be read."""
    return next((stored.lessons for _, stored in _files_of(weights, faults)), ())


def update(weights: Weights, change: Callable[[tuple[Lesson, ...]], list[Lesson]]) -> None:
    """`change` gets what the file holds now, which another server may have changed."""
    with locked(_folder()):
        path = _folder() / f"{hashlib.sha256(repr(weights).encode()).hexdigest()[:16]}.json"
        path = next((found for found, _ in _files_of(weights, [])), path)
        empty = StoredLessons(format=LESSONS, version=NEWEST[LESSONS], weights=weights, lessons=())
        stored = _read(path) if path.exists() else empty
        lessons = tuple(change(stored.lessons)[-MOST_LESSONS:])
        replace_file(path, stored.model_copy(update={"lessons": lessons}).model_dump_json())
        oldest_first = sorted(_folder().glob("*.json"), key=lambda file: file.stat().st_mtime)
        for file in oldest_first[:-MOST_MODELS]:
            with suppress(PermissionError):  # On Windows another program may have it open.
                file.unlink()


def forget(weights: Weights) -> None:
    with locked(_folder()):
        for path, stored in _files_of(weights, []):
            replace_file(path, stored.model_copy(update={"lessons": ()}).model_dump_json())
            with suppress(PermissionError):  # It is empty now, even if it must stay.
                path.unlink()
