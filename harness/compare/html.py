"""A comparison as one HTML file. Its charts are the ones in web/."""

import json
import os
import re
from base64 import b64encode
from pathlib import Path
from string import Template
from urllib.parse import quote

from ..host import PACK_ROOT
from ..media.fidelity import AUDIO_SUFFIXES
from .comparison import Comparison, Pair

HERE, WEB = Path(__file__).parent, PACK_ROOT / "web"
SCRIPTS = (WEB / "dom.js", WEB / "wording.js", WEB / "chart.js", HERE / "page.js")
LARGEST_EMBEDDED_BYTES = 5_000_000  # a larger file is linked, so that memory stays flat
VIDEO_TYPES = {
    ".mp4": "video/mp4",
    ".mov": "video/mp4",
    ".webm": "video/webm",
    ".mkv": "video/webm",
}


def _media(path: Path | None, page: Path) -> dict[str, str] | None:
    if path is None or not path.is_file():
        return None
    suffix = path.suffix.lower()
    group = "audio" if suffix in AUDIO_SUFFIXES else "image"
    kind = VIDEO_TYPES.get(suffix, f"{group}/{suffix[1:].replace('jpg', 'jpeg')}")
    if path.stat().st_size <= LARGEST_EMBEDDED_BYTES:
        return {"kind": kind, "src": f"data:{kind};base64,{b64encode(path.read_bytes()).decode()}"}
    try:
        return {"kind": kind, "src": quote(Path(os.path.relpath(path, page.parent)).as_posix())}
    except ValueError:  # on another of Windows' drives
        return {"kind": kind, "src": path.resolve().as_uri()}


def _is_sound_track(pair: Pair) -> bool:
    """Says whether this sound belongs to a video, and so needs no player of its own."""
    return pair.is_sound and pair.base is not None and pair.base.suffix.lower() in VIDEO_TYPES


def render(comparison: Comparison, verdict: list[str], failures: list[str], page: Path) -> str:
    sides = {"Base": comparison.base, "New": comparison.new}
    data = {
        "verdict": verdict,
        "failures": failures,
        "times": comparison.times(),
        "notes": list(comparison.notes()),
        "sides": [
            {
                "name": f"{side}: {result.name}",
                "note": result.note,
                "runs": [
                    {**run, "title": result.label(run["sampler_node"])} for run in result.runs
                ],
            }
            for side, result in sides.items()
        ],
        "pairs": [
            {
                "label": p.label,
                "figures": p.figures(),
                "files": [] if _is_sound_track(p) else [_media(p.base, page), _media(p.new, page)],
            }
            for p in sorted(comparison.pairs, key=lambda pair: pair.psnr or 0)
        ],
    }
    script = "\n".join(path.read_text(encoding="utf-8") for path in SCRIPTS)
    return Template((HERE / "page.html").read_text(encoding="utf-8")).substitute(
        style=(WEB / "chart.css").read_text(encoding="utf-8"),
        script=re.sub(r"^import .*$", "", script, flags=re.MULTILINE),  # they share one module now
        data=json.dumps(data).replace("<", "\\u003c"),  # so that no title can end the element
    )
