"""An example workflow on a demo model: uncached, cached, and with fewer steps."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..api.client import Client, Prompt
from ..console import markdown_table
from ..graphs.edits import overridden, without_lossy
from ..host import PACK_ROOT
from ..media.fidelity import psnr, result_frames
from ..runner import run_prompt, work
from ..tune.learning import learning_prompts
from ..workflow import read_workflow, to_prompt
from .pretrained import CREDIT
from .swap import on_demo_models


@dataclass(frozen=True)
class Case:
    workflow: str
    pretrained: str | None = None
    overrides: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.workflow}-{self.pretrained}" if self.pretrained else self.workflow

    @property
    def weights(self) -> str:
        return f"real, as {self.pretrained}" if self.pretrained else "tiny"

    def __str__(self) -> str:
        return f"{self.workflow} (weights: {self.weights})"


AT_3 = ("SlipstreamAutoCache.speedup=3",)
REAL_CASES = [
    Case("flux_auto_cache", "flow", AT_3),
    Case("flux_profile_apply", "flow", AT_3),
    Case("flux_auto_cache", "eps", AT_3),
]
TINY_CASES = [
    Case(name) for name in ("flux_cache_dit", "flux_teacache", "wan_teacache", "wan_cache_dit")
]


@dataclass(frozen=True)
class Side:
    frames: np.ndarray
    milliseconds: float
    run: dict[str, Any]

    @property
    def work(self) -> int:
        return work(self.run)


@dataclass(frozen=True)
class Comparison:
    case: Case
    text: str
    uncached: Side
    cached: Side
    fewer_steps: Side  # the fewest that do at least the cached side's work

    @property
    def speedup(self) -> float:
        return self.uncached.milliseconds / self.cached.milliseconds

    def psnr(self, side: Side) -> float:
        return psnr(self.uncached.frames, side.frames)


def compare_case(client: Client, case: Case, folder: Path, rounds: int) -> Comparison:
    info = client.object_info
    workflow = read_workflow(PACK_ROOT / "workflows" / f"{case.workflow}.json")
    cached = on_demo_models(to_prompt(workflow, info), case.pretrained)
    cached = overridden(cached, case.overrides, info)
    plain = without_lossy(cached, info)
    for name in filter(None, (node["inputs"].get("profile") for node in cached.values())):
        one_picture = overridden(plain, ["EmptySD3LatentImage.batch_size=1"], info)
        for queue, prompt in enumerate(learning_prompts(one_picture, name, info), 1):
            run_prompt(client, prompt, folder / f"learning-{queue}")
    prompts = {"uncached": plain, "cached": cached}
    # The real weights take long enough to be timed once.
    uncached, fast = _sides(client, prompts, folder, 1 if case.pretrained else rounds)
    steps = math.ceil(uncached.run["settings"]["steps"] * fast.work / uncached.work)
    fewer = {"fewer-steps": overridden(plain, [f"KSampler.steps={steps}"], info)}
    text = next(node["inputs"]["text"] for node in cached.values() if "text" in node["inputs"])
    return Comparison(case, text, uncached, fast, *_sides(client, fewer, folder, 1))


def _sides(client: Client, prompts: dict[str, Prompt], folder: Path, rounds: int) -> list[Side]:
    results: dict[str, list[dict[str, Any]]] = {side: [] for side in prompts}
    for i in range(1, rounds + 1):  # in turns, so that a busy moment hits both sides
        for side, prompt in prompts.items():
            results[side].append(run_prompt(client, prompt, folder / f"{side}-{i}"))
    return [
        Side(
            result_frames(runs[0], folder / f"{side}-1"),
            min(result["runs"][0]["total_ms"] for result in runs),
            runs[0]["runs"][0],
        )
        for side, runs in results.items()
    ]


def table(comparisons: list[Comparison], rounds: int) -> str:
    times = ["Uncached", "Cached", "Speed-up"]
    header = ["Workflow", "Weights", *times, "Work", "PSNR", "Fewer steps"]
    rows = [
        [
            c.case.workflow,
            c.case.weights,
            f"{c.uncached.milliseconds:.0f} ms",
            f"{c.cached.milliseconds:.0f} ms",
            f"{c.speedup:.2f}x",
            f"{c.cached.work} of {c.uncached.work} {'calls' if c.case.pretrained else 'blocks'}",
            f"{c.psnr(c.cached):.1f} dB",
            f"{c.psnr(c.fewer_steps):.1f} dB at {c.fewer_steps.run['settings']['steps']}",
        ]
        for c in comparisons
    ]
    device = comparisons[0].cached.run["device"]["name"]
    has_real = any(c.case.pretrained for c in comparisons)
    return "\n".join(
        [
            markdown_table(header, rows),
            "",
            *([f"The real weights are {CREDIT}, timed once."] if has_real else []),
            f"Times are the sampler's wall clock on {device}; the tiny models' best of {rounds}.",
            "PSNR is against the uncached pictures. Fewer steps do at least the cache's work.",
            "",
            *(f"- {c.case}: {_settings(c.cached.run)}" for c in comparisons),
        ]
    )


def _settings(run: dict[str, Any]) -> str:
    sampling = {key: run["settings"][key] for key in ("sampler", "steps", "cfg", "seed")}
    settings = {**sampling, **run["cache"]["settings"]}
    if run["cache"]["polynomial"]:
        settings["polynomial"] = run["cache"]["polynomial"]
    return ", ".join(f"{key}={value}" for key, value in settings.items() if value != "")
