"""TeaCache polynomials that users have fitted with `slipstream calibrate`."""

from pathlib import Path

import folder_paths

from ...cache_backends.coefficients import Polynomial, Signal
from ..reporting.formats import CALIBRATION, PROFILE, read_stored
from .stores.folder import FOLDER, folders

NONE = "none"


def available() -> list[str]:
    folders()
    names = (name for name in folder_paths.get_filename_list(FOLDER) if name.endswith(".json"))
    return [NONE, *(name for name in names if not _is_profile(name))]


def _is_profile(name: str) -> bool:
    try:
        return (
            PROFILE.encode() in Path(folder_paths.get_full_path_or_raise(FOLDER, name)).read_bytes()
        )
    except OSError:  # choosing it says what is wrong
        return False


def content(name: str) -> bytes:
    if name == NONE:
        return b""
    if name not in available():
        raise ValueError(f"There is no calibration {name!r} in ComfyUI's models/{FOLDER} folder.")
    return Path(folder_paths.get_full_path_or_raise(FOLDER, name)).read_bytes()


def read(name: str) -> Polynomial | None:
    if name == NONE:
        return None
    text = content(name)
    try:
        stored = read_stored(text, CALIBRATION)
    except ValueError as error:
        raise ValueError(
            f"{name} is not a calibration that this Slipstream reads ({error}). "
            "Make it again with `slipstream calibrate`."
        ) from error
    signal, coefficients = Signal(stored["signal"]), tuple(stored["coefficients"])
    return Polynomial(
        stored["family"], signal, coefficients, None, fitted_on=tuple(stored["range"])
    )
