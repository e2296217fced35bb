"""An example workflow on the demo models, with its cache bypassed and with it on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..client import Client
from ..edits import CACHE_NODES, bypassed
from ..fidelity import psnr, result_frames
from ..host import PACK_ROOT
from ..runner import run_prompt
from ..tables import markdown_table
from ..workflow import read_workflow, to_prompt
from .swap import on_demo_models

WORKFLOWS = ("flux_cache_dit", "flux_teacache", "wan_teacache", "wan_cache_dit")


@dataclass(frozen=True)
class Side:
    frames: np.ndarray
    milliseconds: float
    run: dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    name: str
    text: str
    uncached: Side
    cached: Side

    @property
    def speedup(self) -> float:
        return self.uncached.milliseconds / self.cached.milliseconds

    @property
    def psnr(self) -> float:
        return psnr(self.uncached.frames, self.cached.frames)


def compare_workflow(client: Client, name: str, folder: Path, rounds: int) -> Comparison:
    workflow = read_workflow(PACK_ROOT / "workflows" / f"{name}.json")
    cached = on_demo_models(to_prompt(workflow, client.object_info))
    prompts = {"uncached": bypassed(cached, CACHE_NODES), "cached": cached}
    results: dict[str, list[dict[str, Any]]] = {side: [] for side in prompts}
    for i in range(1, rounds + 1):  # in turns, so that a busy moment hits both sides
        for side, prompt in prompts.items():
            results[side].append(run_prompt(client, prompt, folder / f"{side}-{i}"))
    sides = {
        side: Side(
            result_frames(runs[0], folder / f"{side}-1"),
            min(result["runs"][0]["total_ms"] for result in runs),
            runs[0]["runs"][0],
        )
        for side, runs in results.items()
    }
    text = next(node["inputs"]["text"] for node in cached.values() if "text" in node["inputs"])
    return Comparison(name, text, **sides)


def table(comparisons: list[Comparison], rounds: int) -> str:
    rows = [
        [
            c.name,
            f"{c.uncached.milliseconds:.0f} ms",
            f"{c.cached.milliseconds:.0f} ms",
            f"{c.speedup:.2f}x",
            f"{c.cached.run['blocks_run']} of {c.uncached.run['blocks_run']}",
            f"{c.psnr:.1f} dB",
        ]
        for c in comparisons
    ]
    device = comparisons[0].cached.run["device"]["name"]
    return "\n".join(
        [
            markdown_table(
                ["Workflow", "Uncached", "Cached", "Speed-up", "Blocks run", "PSNR"], rows
            ),
            "",
            f"Wall-clock sampling time of the tiny demo models on {device}; best of {rounds}.",
            "PSNR is against the uncached picture. The settings are the workflows' own:",
            "",
            *(f"- {c.name}: {_settings(c.cached.run)}" for c in comparisons),
        ]
    )


def _settings(run: dict[str, Any]) -> str:
    sampling = {key: run["settings"][key] for key in ("sampler", "steps", "cfg", "seed")}
    settings = {**sampling, **run["cache"]["settings"]}
    if run["cache"]["polynomial"]:
        settings["polynomial"] = run["cache"]["polynomial"]
    return ", ".join(f"{key}={value}" for key, value in settings.items())
