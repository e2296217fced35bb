"""Profiles in ComfyUI's models/slipstream folder. docs/report-format.md describes the file."""

import difflib
import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from ...reporting.formats import NEWEST, PROFILE, FromNewerVersion
from . import files
from .folder import FOLDER, folders
from .formats import StoredProfile

EMPTY = StoredProfile(format=PROFILE, version=NEWEST[PROFILE])
LONGEST_NAME = 60  # A file system may count each character four times over.
# Some system forbids these in a file's name, or would take them for a folder or a device.
UNSAFE = re.compile(r'[<>:"/\\|?*\x00-\x1f]|^\.|\.$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.I)


def clean_name(text: str) -> str:
    name = text.strip().removesuffix(".json")
    if not name or len(name) > LONGEST_NAME or UNSAFE.search(name) or not name.isprintable():
        raise ValueError(
            f"{text!r} cannot be a profile's name. It names a file in models/{FOLDER}, so use 1 to "
            f"{LONGEST_NAME} letters, digits, spaces, - and _, with no folder."
        )
    return name


def path_of(name: str) -> Path:
    """Returns where the profile is, or else where it would be written."""
    paths = [folder / f"{clean_name(name)}.json" for folder in folders()]
    return next((path for path in paths if path.exists()), paths[0])


def names() -> list[str]:
    """Lists the profiles that exist. The folder holds calibrations too."""
    paths = (path for folder in folders() for path in folder.glob("*.json") if path.is_file())
    usable = (path for path in paths if not UNSAFE.search(path.stem))
    return sorted({path.stem for path in usable if PROFILE.encode() in path.read_bytes()})


def why_missing(name: str) -> str:
    known = {each.casefold(): each for each in names()}
    near = difflib.get_close_matches(name.casefold(), known, 1)
    remedy = (
        f"There are: {', '.join(known.values())}"
        if known
        else "Make it with Learn Auto Cache Profile"
    )
    remedy = f"The nearest name is {known[near[0]]!r}" if near else remedy
    return f"there is no {name}.json in models/{FOLDER}. {remedy}"


def fingerprint(name: str | None) -> str:
    """Returns a hash of the file. A name that comes through a link is None, and may be any."""
    try:
        paths = [path_of(name)] if name else []
        if name is None:
            paths = sorted(path for folder in folders() for path in folder.glob("*.json"))
        return " ".join(hashlib.sha256(files.content_of(path)).hexdigest() for path in paths)
    except (ValueError, OSError):  # The node itself says what is wrong.
        return ""


def read(name: str) -> StoredProfile | None:
    path = path_of(name)
    try:
        return None if (stored := files.read(path, EMPTY)) is EMPTY else stored
    except (ValueError, OSError) as error:
        may_be_sound = isinstance(error, FromNewerVersion | OSError)
        remedy = "" if may_be_sound else " Use another name, or delete it and learn again."
        raise ValueError(
            f"models/{FOLDER}/{path.name} is not a profile that this Slipstream reads ({error}). "
            f"It was left as it is.{remedy}"
        ) from error


def update(
    name: str, change: Callable[[StoredProfile], StoredProfile]
) -> tuple[StoredProfile, str]:
    return files.update(path_of(name), EMPTY, change)
