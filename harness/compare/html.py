"""A comparison as one HTML file that needs nothing else. Its charts are the ones in web/."""

import base64
import json
import re
from pathlib import Path
from string import Template

from ..host import PACK_ROOT
from .comparison import Comparison

HERE, WEB = Path(__file__).parent, PACK_ROOT / "web"
SCRIPTS = (WEB / "dom.js", WEB / "wording.js", WEB / "chart.js", HERE / "page.js")
VIDEO_TYPES = {
    ".mp4": "video/mp4",
    ".mov": "video/mp4",
    ".webm": "video/webm",
    ".mkv": "video/webm",
}


def _data_url(path: Path | None) -> str | None:
    if path is None or not path.is_file():
        return None
    suffix = path.suffix.lower()
    kind = VIDEO_TYPES.get(suffix, f"image/{suffix[1:].replace('jpg', 'jpeg')}")
    return f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"


def render(comparison: Comparison, failures: list[str]) -> str:
    sides = {"Base": comparison.base, "New": comparison.new}
    data = {
        "failures": failures,
        "times": comparison.times(),
        "notes": list(comparison.notes()),
        "sides": [
            {
                "name": f"{side}: {result.name}",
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
                "files": [_data_url(p.base), _data_url(p.new)],
            }
            for p in comparison.pairs
        ],
    }
    script = "\n".join(path.read_text(encoding="utf-8") for path in SCRIPTS)
    return Template((HERE / "page.html").read_text(encoding="utf-8")).substitute(
        style=(WEB / "chart.css").read_text(encoding="utf-8"),
        script=re.sub(r"^import .*$", "", script, flags=re.MULTILINE),  # they share one module now
        data=json.dumps(data).replace("<", "\\u003c"),  # so that no title can end the element
    )
