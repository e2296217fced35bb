"""Reads back what `slipstream run` or Timing Report stored."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import HarnessError
from ..fidelity import PICTURE_SUFFIXES, VIDEO_SUFFIXES
from ..messages import node_label
from ..runner import FORMAT, RESULT_FILE, VERSION

NEWEST = {FORMAT: VERSION, "slipstream.timing": 1}


@dataclass(frozen=True)
class Result:
    name: str
    times_ms: dict[str, float]  # "total", the stages, and "steps": whichever were recorded
    runs: list[dict[str, Any]]
    prompt: dict[str, Any]
    pictures: dict[str, list[Path]]  # by node

    def label(self, node: str) -> str:
        return node_label(node, self.prompt) if node in self.prompt else f"node {node}"


def read_result(given: Path) -> Result:
    path = given / RESULT_FILE if given.is_dir() else given
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > NEWEST[stored["format"]]:
            raise HarnessError(f"{path} is from a newer Slipstream. Update this one to read it.")
        return _result(str(given), stored, path.parent)
    except OSError as error:
        raise HarnessError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise HarnessError(f"{path} is not a run.json or a timing report ({cause}).") from error


def _result(name: str, stored: dict[str, Any], folder: Path) -> Result:
    times = {"total": stored["total_ms"]} if "total_ms" in stored else {}
    times |= stored.get("stages_ms", {})
    if stored["runs"]:
        times["steps"] = sum(run["total_ms"] for run in stored["runs"])
    pictures: dict[str, list[Path]] = {}
    for output in stored.get("outputs", []):
        path = folder / Path(output["file"]).name  # a result never points outside its folder
        if path.suffix.lower() in PICTURE_SUFFIXES + VIDEO_SUFFIXES:
            pictures.setdefault(output["node"], []).append(path)
    times = {stage: float(ms) for stage, ms in times.items()}
    return Result(name, times, stored["runs"], stored.get("prompt", {}), pictures)
