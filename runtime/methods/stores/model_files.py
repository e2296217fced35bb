"""Finds each model's file in models/slipstream/speed_up. It deletes only what it made and reads."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from ....cache_backends.deciding.learned import Weights
from ...reporting.formats import NEWEST, SPEED_UP, FromNewerVersion
from . import files
from .folder import FOLDER, folders
from .formats import StoredLearning
from .identity import are_alike

MOST_MODELS = 32  # Beyond these, the one that was used least recently goes.
DAMAGED = ".damaged"
OWN_NAME = re.compile(r"[0-9a-f]{16}(-\d+)?\.json")  # Any other file is the user's.


def _folder() -> Path:
    return folders()[0] / "speed_up"


def _empty(weights: Weights) -> StoredLearning:
    return StoredLearning(format=SPEED_UP, version=NEWEST[SPEED_UP], weights=weights)


def _paths() -> list[Path]:
    in_memory = (path for path in files.unwritten if path.parent == _folder())
    return sorted({*_folder().glob("*.json"), *in_memory})


def _names_for(weights: Weights) -> Iterator[Path]:
    stem = hashlib.sha256(repr(weights).encode()).hexdigest()[:16]
    yield _folder() / f"{stem}.json"
    yield from (_folder() / f"{stem}-{number}.json" for number in count(2))


def _files_of(weights: Weights, faults: list[str]) -> Iterator[tuple[Path, StoredLearning]]:
    """Yields ours before the user's copies, and adds a sentence for each that cannot be read."""
    likeliest = next(_names_for(weights))
    for path in sorted(_paths(), key=lambda p: (p != likeliest, not OWN_NAME.fullmatch(p.name))):
        try:
            if are_alike((stored := files.read(path, _empty(weights))).weights, weights):
                yield path, stored
        except (ValueError, OSError) as error:  # It may be another model's.
            is_damaged = isinstance(error, ValueError) and not isinstance(error, FromNewerVersion)
            faults.append(f"{_fault(path, error, is_damaged)}.")


def _fault(path: Path, cause: Exception, is_damaged: bool) -> str:
    """Sets a damaged file of ours aside, so that learning begins again, and says so."""
    outcome = "was left as it is"
    if is_damaged and OWN_NAME.fullmatch(path.name):
        with suppress(OSError):
            outcome = f"is now {path.replace(path.with_suffix(DAMAGED)).name}"
    return f"models/{FOLDER}/speed_up/{path.name} cannot be read ({cause}), and {outcome}"


class ModelFile:
    def __init__(self, weights: Weights) -> None:
        self.faults: list[str] = []
        path, self.stored = next(_files_of(weights, self.faults), (None, _empty(weights)))
        self._is_new = path is None or not OWN_NAME.fullmatch(path.name)
        if path is None or self._is_new:
            taken = _paths()
            path = next(each for each in _names_for(weights) if each not in taken)
        else:  # The others were reported when this one was made.
            self.faults = [fault for fault in self.faults if DAMAGED in fault]
        self._path = path

    def update(self, change: Callable[[StoredLearning], StoredLearning]) -> StoredLearning:
        stored, fault = files.update(self._path, self.stored, change)
        self.faults += filter(None, [fault])
        if self._is_new:
            with suppress(OSError):  # On Windows another program may have one open.
                _drop_least_recently_used(stored)
        return stored


def _drop_least_recently_used(kept: StoredLearning) -> None:
    understood = []
    for path in filter(lambda path: OWN_NAME.fullmatch(path.name), _folder().glob("*.json")):
        with suppress(ValueError, OSError):
            files.read(path, kept)
            understood.append(path)
    for path in sorted(understood, key=lambda path: path.stat().st_mtime)[:-MOST_MODELS]:
        path.unlink()


def forget(weights: Weights) -> None:
    """Raises an OSError if it cannot. An empty file of ours keeps a user's copy from being read."""
    paths = [path for path, _ in _files_of(weights, [])]
    own = [path for path in paths if OWN_NAME.fullmatch(path.name)]
    for path in own:
        files.unwritten.pop(path, None)
        path.unlink(missing_ok=True)
    if own != paths:
        ModelFile(weights).update(lambda _: _empty(weights))
