"""The workflow that ComfyUI keeps inside the pictures, videos and sound that it saves."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import av
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from ..errors import HarnessError
from .fidelity import AUDIO_SUFFIXES, PICTURE_SUFFIXES, VIDEO_SUFFIXES

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def embedded_texts(path: Path) -> dict[str, str] | None:
    """Returns whichever of `prompt` and `workflow` a file has, or None if it is no media file."""
    with path.open("rb") as file:
        is_png = file.read(8) == PNG_SIGNATURE
    try:
        if is_png:
            with PngImageFile(path) as image:  # unlike Image.open, takes a picture of any size
                tags: dict[Any, Any] = dict(image.info)
        elif path.suffix.lower() in PICTURE_SUFFIXES:
            with Image.open(path) as picture:  # its EXIF fields read "prompt:{...}"
                tags = dict(str(text).partition(":")[::2] for text in picture.getexif().values())
        elif path.suffix.lower() in VIDEO_SUFFIXES + AUDIO_SUFFIXES:
            tags = _container_tags(path)
        else:
            return None
    except (SyntaxError, ValueError, av.FFmpegError, Image.DecompressionBombError) as error:
        raise HarnessError(f"Cannot read {path}: {error}.") from error
    found = {str(name).lower(): text for name, text in tags.items()}  # Matroska's are in capitals
    return {name: str(found[name]) for name in ("prompt", "workflow") if found.get(name)}


def _container_tags(path: Path) -> dict[str, str]:
    with av.open(str(path)) as media:
        owners = (media, *media.streams)
        tags = {name.lower(): text for owner in owners for name, text in owner.metadata.items()}
    # Video Helper Suite puts both into the comment.
    with suppress(ValueError, AttributeError):
        for name, value in json.loads(tags.get("comment", "")).items():
            tags.setdefault(name, value if isinstance(value, str) else json.dumps(value))
    return tags
