"""Reads back what `slipstream run` or Timing Report stored."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...runtime.reporting.formats import RUN, TIMING, read_stored, warnings_of
from ..api.messages import node_label
from ..errors import HarnessError
from ..media.fidelity import AUDIO_SUFFIXES, PICTURE_SUFFIXES, VIDEO_SUFFIXES
from ..runner import RESULT_FILE


@dataclass(frozen=True)
class Result:
    name: str
    times_ms: dict[str, float]  # "total" and the stages, where they were recorded
    runs: list[dict[str, Any]]
    prompt: dict[str, Any]
    media: dict[str, list[Path]]  # pictures, videos and sound, by node
    folder: Path
    note: str | None  # why a timing report has no runs
    warnings: list[str]
    seeds: dict[Path, list[int]] = field(default_factory=dict)  # They are listed by folder.

    def seed_of(self, file: Path | None) -> str:
        seeds = self.seeds.get(file.parent, ()) if file else ()
        return f", seed {' and '.join(map(str, seeds))}" if seeds else ""

    def label(self, node: str) -> str:
        return node_label(node, self.prompt) if node in self.prompt else f"node {node}"


def read_result(given: Path) -> Result:
    path = given / RESULT_FILE if given.is_dir() else given
    try:
        return _result(str(given), read_stored(path.read_bytes(), RUN, TIMING), path.parent)
    except OSError as error:
        raise HarnessError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise HarnessError(
            f"Cannot read {path} as a run.json or timing report: {error}."
        ) from error


def joined(results: list[Result]) -> Result:
    """Returns the results of several seeds as one."""
    first = results[0]
    return replace(
        first,
        times_ms={
            row: sum(each.times_ms.get(row, 0) for each in results) for row in first.times_ms
        },
        runs=[run for each in results for run in each.runs],
        media={
            node: [f for each in results for f in each.media.get(node, [])] for node in first.media
        },
        warnings=list(dict.fromkeys(warning for each in results for warning in each.warnings)),
        seeds={folder: own for each in results for folder, own in each.seeds.items()},
    )


def _result(name: str, stored: dict[str, Any], folder: Path) -> Result:
    note = None if stored.get("note") is None else str(stored["note"])
    warnings = warnings_of(stored)
    if stored["format"] == TIMING:
        stored = {"runs": stored["runs"]}
    times = {"total": stored["total_ms"]} if "total_ms" in stored else {}
    times |= stored.get("stages_ms", {})
    media: dict[str, list[Path]] = {}
    for output in stored.get("outputs", []):
        path = folder / Path(output["file"]).name  # a result never points outside its folder
        if path.suffix.lower() in PICTURE_SUFFIXES + VIDEO_SUFFIXES + AUDIO_SUFFIXES:
            media.setdefault(output["node"], []).append(path)
    used = (run["settings"].get("seed") for run in stored["runs"])
    seeds = {folder: list(dict.fromkeys(each for each in used if isinstance(each, int)))[:2]}
    prompt = stored.get("prompt", {})
    return Result(name, times, stored["runs"], prompt, media, folder, note, warnings, seeds)
