"""Runs the self-test's parts, and writes what they found as one Markdown page."""

import platform
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path

import torch

from ...runtime.devices import has_nccl, name_of
from ..console import markdown_table, say
from ..host import PACK_ROOT

PASSED, FAILED, SKIPPED, NOT_REACHED = "passed", "FAILED", "skipped", "not reached"
LIBRARIES = ("numpy", "cache-dit", "diffusers", "transformers", "comfy-kitchen", "comfy-aimdo")

Part = Callable[[], str]  # It returns what it saw, or raises.


class Skipped(Exception):
    """Says why this machine cannot run a part."""


def require(condition: bool, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


@dataclass(frozen=True)
class Outcome:
    verdict: str = NOT_REACHED
    text: str = ""
    seconds: float = 0.0


def run_parts(parts: Mapping[str, Part], device: torch.device, path: Path) -> bool:
    """Returns whether none failed. The page is written after each, since a driver may crash."""
    outcomes, versions = dict.fromkeys(parts, Outcome()), _versions(device)
    path.write_text(_page(outcomes, versions), encoding="utf-8")
    for number, (name, part) in enumerate(parts.items(), 1):
        say(f"[{number}/{len(parts)}] {name}")
        started = time.perf_counter()
        outcomes[name] = Outcome(*_tried(part), time.perf_counter() - started)
        path.write_text(_page(outcomes, versions), encoding="utf-8")
    return all(outcome.verdict != FAILED for outcome in outcomes.values())


def _tried(part: Part) -> tuple[str, str]:
    try:
        return PASSED, part()
    except Skipped as cause:
        return SKIPPED, str(cause)
    except Exception as error:  # The other parts may still work.
        traceback.print_exc()
        frames = traceback.extract_tb(error.__traceback__)
        last = next(frame for frame in reversed(frames) if frame.filename != __file__)
        place = f"{Path(last.filename).name}, line {last.lineno}"
        return FAILED, f"{type(error).__name__}: {error} ({place})"


def _versions(device: torch.device) -> dict[str, str]:
    def installed(name: str) -> str:
        return next((found.version for found in metadata.distributions(name=name)), "missing")

    project = PACK_ROOT / "pyproject.toml"  # A clone in custom_nodes is not installed.
    own = (
        project.read_text("utf-8").split('\nversion = "')[1].split('"')[0]
        if project.exists()
        else None
    )
    return {
        "Slipstream": own or installed("comfyui-slipstream"),
        "ComfyUI": import_module("comfyui_version").__version__,
        "Device": f"{device}: {name_of(device)}",
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "torch": f"{torch.__version__}, {'with' if has_nccl() else 'without'} NCCL",
        **{name: installed(name) for name in LIBRARIES},
    }


def _page(outcomes: Mapping[str, Outcome], versions: Mapping[str, str]) -> str:
    home = str(Path.home())  # It holds the user's name, and the page is for a public report.
    rows = [
        [name, outcome.verdict, f"{outcome.seconds:.0f} s", outcome.text.replace(home, "HOME")]
        for name, outcome in outcomes.items()
    ]
    results = markdown_table(["Part", "Result", "Time", "What it saw"], rows)
    machine = markdown_table(["What", "Version"], list(versions.items()))
    return f"# Slipstream self-test\n\n{results}\n\n{machine}\n"
