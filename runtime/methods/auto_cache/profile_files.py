"""Profiles in ComfyUI's models/slipstream folder. docs/report-format.md describes the file."""

import hashlib
import json
import os
import re
from dataclasses import asdict
from pathlib import Path

import numpy as np

from ....cache_backends.profiles.profile import Conditions, Entry, Profile, Trial
from ....cache_backends.profiles.statistics import PathStatistics, square_root
from ...options import Options
from ...reporting.formats import NEWEST, PROFILE, read_stored
from ..folder import FOLDER, folders

LONGEST_NAME = 60  # characters, which a file system may count four times over
# What some system forbids in a file's name, or would take for a folder or a device.
UNSAFE = re.compile(r'[<>:"/\\|?*\x00-\x1f]|^\.|\.$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.I)
LOCK_SECONDS = 60


def clean_name(text: str) -> str:
    name = text.strip().removesuffix(".json")
    if not name or len(name) > LONGEST_NAME or UNSAFE.search(name) or not name.isprintable():
        raise ValueError(
            f"{text!r} cannot be a profile's name. It names a file in models/{FOLDER}, so use 1 to "
            f"{LONGEST_NAME} letters, digits, spaces, - and _, with no folder."
        )
    return name


def path_of(name: str) -> Path:
    """Where the profile is, or else where it would be written."""
    paths = [folder / f"{clean_name(name)}.json" for folder in folders()]
    return next((path for path in paths if path.exists()), paths[0])


def fingerprint(name: str | None) -> str:
    """Changes with the file. A name that comes through a link is None, and may be any file."""
    try:
        paths = [path_of(name)] if name else []
        if name is None:
            paths = sorted(path for folder in folders() for path in folder.glob("*.json"))
        return " ".join(hashlib.sha256(path.read_bytes()).hexdigest() for path in paths)
    except (ValueError, OSError):  # the node itself says what is wrong
        return ""


def read(name: str) -> Profile | None:
    path = path_of(name)
    try:
        return Profile(tuple(map(_entry, read_stored(path.read_bytes(), PROFILE)["entries"])))
    except FileNotFoundError:
        return None
    except (ValueError, OSError) as error:
        raise ValueError(
            f"models/{FOLDER}/{path.name} is not a profile that this Slipstream reads ({error}). "
            "It was left as it is. Use another name, or delete it and learn again."
        ) from error


def add(name: str, entry: Entry) -> Profile:
    """Adds to what the file holds now, which another server may have changed."""
    from filelock import FileLock  # torch requires it

    path = path_of(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".profiles.lock"), timeout=LOCK_SECONDS):
        profile = (read(name) or Profile()).with_entry(entry)
        entries = list(map(_stored, profile.entries))
        content = {"format": PROFILE, "version": NEWEST[PROFILE], "entries": entries}
        text = json.dumps(content, separators=(",", ":"), allow_nan=False)
        partial = path.with_name(".profile.partial")
        try:
            with partial.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return profile


def _stored(entry: Entry) -> Options:
    statistics = entry.statistics
    # Rounding a square root leaves a valid matrix of inner products. Rounding that would not.
    roots = square_root(statistics.products)
    return {
        "conditions": asdict(entry.conditions),
        "pictures": statistics.pictures,
        "changes": entry.changes,
        "runs": entry.runs,
        "trials": list(map(asdict, entry.trials)),
        "values": statistics.values.tolist(),
        "roots": [_rounded(root[np.tril_indices(len(root))]) for root in roots],
        "deviations": _rounded(statistics.deviations.ravel()),
    }


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.8g}") for value in values]


def _entry(stored: Options) -> Entry:
    fields = {name: stored["conditions"][name] for name in Conditions.__annotations__}
    fields |= {name: tuple(fields[name]) for name in ("times", "restarts")}
    conditions = Conditions(**fields)
    bands, parts, count = conditions.bands, conditions.parts, len(conditions.times)
    roots = np.zeros((bands, 1 + parts * count, 1 + parts * count))
    roots[(slice(None), *np.tril_indices(roots.shape[1]))] = stored["roots"]
    statistics = PathStatistics(
        stored["pictures"],
        np.array(stored["values"]),
        roots @ roots.swapaxes(1, 2),
        np.reshape(stored["deviations"], (3, bands, parts, count)),
    )
    trials = tuple(Trial(t["evaluations"], t["pictures"], t["psnr"]) for t in stored["trials"])
    return Entry(conditions, statistics, tuple(stored["changes"]), tuple(stored["runs"]), trials)
