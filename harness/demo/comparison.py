"""An example workflow on a demo model: uncached, cached, and its rivals at the same work."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime.reporting.ratios import doubt_about, sampling_ms
from ..api.client import Client, Prompt
from ..batch.settling import with_plan
from ..console import markdown_table, say
from ..graphs.edits import overridden, without_lossy
from ..host import PACK_ROOT
from ..media.fidelity import psnr, result_frames
from ..runner import run_prompt, work
from ..tune.variants import Variant, applied
from ..workflow import read_workflow, to_prompt
from .first_queues import QUEUES, FirstQueue, first_queues, first_queues_table
from .pretrained import CREDIT
from .swap import on_demo_models


@dataclass(frozen=True)
class Case:
    workflow: str
    pretrained: str | None = None
    overrides: tuple[str, ...] = ()
    queues: int = QUEUES  # On the real weights, Speed Up first makes these from nothing.

    @property
    def name(self) -> str:
        return f"{self.workflow}-{self.pretrained}" if self.pretrained else self.workflow

    @property
    def weights(self) -> str:
        return f"real, as {self.pretrained}" if self.pretrained else "tiny"

    def __str__(self) -> str:
        return f"{self.workflow} (weights: {self.weights})"


REAL_CASES = [Case("flux_speed_up", "large", ("EmptySD3LatentImage.batch_size=3",))]
THRESHOLDS, THRESHOLDS_TRIED = (0.05, 3.0), 4  # EasyCache's is searched for between these.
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
    easycache: Side | None  # It is Speed Up's rival, and has the nearest such work.
    first: list[FirstQueue]

    @property
    def speedup(self) -> float:
        return self.uncached.milliseconds / self.cached.milliseconds

    def psnr(self, side: Side) -> float:
        return psnr(self.uncached.frames, side.frames)

    def figures(self, side: Side) -> str:
        count = side.run["settings"]["latent_shape"][0]
        pairs = (np.split(each.frames, count) for each in (self.uncached, side))
        return f"{self.psnr(side):.1f} / {min(map(psnr, *pairs)):.1f} dB"


def compare_case(client: Client, case: Case, folder: Path, rounds: int) -> Comparison:
    info = client.object_info
    workflow = read_workflow(PACK_ROOT / "workflows" / f"{case.workflow}.json")
    cached = on_demo_models(to_prompt(workflow, info), case.pretrained)
    cached = overridden(cached, case.overrides, info)
    plain = without_lossy(cached, info)
    first = []
    if case.pretrained:
        one_picture = overridden(cached, [f"{_latent_node(cached)}.batch_size=1"], info)
        first = first_queues(client, one_picture, folder, case.queues)
        cached = with_plan(cached, first[-1].report["plan"])
    prompts = {"uncached": plain, "cached": cached}
    # The real weights take long enough to be timed once.
    uncached, fast = _sides(client, prompts, folder, 1 if case.pretrained else rounds)
    steps = math.ceil(uncached.run["settings"]["steps"] * fast.work / uncached.work)
    fewer = {"fewer-steps": overridden(plain, [f"KSampler.steps={steps}"], info)}
    text = next(node["inputs"]["text"] for node in cached.values() if "text" in node["inputs"])
    (fewer_steps,) = _sides(client, fewer, folder, 1)
    easycache = _easycache(client, plain, folder, fast.work) if case.pretrained else None
    return Comparison(case, text, uncached, fast, fewer_steps, easycache, first)


def _latent_node(prompt: Prompt) -> str:
    return next(key for key, node in prompt.items() if "batch_size" in node["inputs"])


def _easycache(client: Client, plain: Prompt, folder: Path, wanted: int) -> Side:
    """Bisects its threshold, and returns the run with the least work that is not under `wanted`."""
    (low, high), tried = THRESHOLDS, list[Side]()
    while len(tried) < THRESHOLDS_TRIED and wanted not in (side.work for side in tried):
        threshold = round(math.sqrt(low * high), 2)
        prompt = applied(
            plain, Variant("EasyCache", {"reuse_threshold": threshold}), client.object_info
        )
        tried += _sides(client, {f"easycache-{threshold}": prompt}, folder, 1)
        low, high = (threshold, high) if tried[-1].work > wanted else (low, threshold)
    return min(tried, key=lambda side: (side.work < wanted, abs(side.work - wanted)))


def _sides(client: Client, prompts: dict[str, Prompt], folder: Path, rounds: int) -> list[Side]:
    results: dict[str, list[dict[str, Any]]] = {side: [] for side in prompts}
    for i in range(1, rounds + 1):  # in turns, so that a busy moment hits both sides
        for side, prompt in prompts.items():
            say(f"  {side}, round {i} of {rounds}" if rounds > 1 else f"  {side}")
            results[side].append(run_prompt(client, prompt, folder / f"{side}-{i}"))
    return [
        Side(
            result_frames(runs[0], folder / f"{side}-1"),
            min(sampling_ms(result["runs"][0]) for result in runs),
            runs[0]["runs"][0],
        )
        for side, runs in results.items()
    ]


def table(comparisons: list[Comparison], rounds: int) -> str:
    header = ["Workflow", "Weights", "Speed-up", "Work", "PSNR / worst", "Fewer steps", "EasyCache"]
    rows = [
        [
            c.case.workflow,
            c.case.weights,
            f"{c.speedup:.2f}x",
            f"{c.cached.work} of {c.uncached.work} {'calls' if c.case.pretrained else 'blocks'}",
            c.figures(c.cached),
            f"{c.figures(c.fewer_steps)} at {c.fewer_steps.run['settings']['steps']}",
            f"{c.figures(c.easycache)} at {c.easycache.work}" if c.easycache else "-",
        ]
        for c in comparisons
    ]
    doubts = (
        (c.case, doubt_about(c.speedup, c.uncached.work / c.cached.work)) for c in comparisons
    )
    device = comparisons[0].cached.run["device"]["name"]
    of_real_weights = [
        f"The real weights are {CREDIT}, timed once.",
        "Speed Up's row is of other pictures, by the plan that its queues ended on.",
    ]
    return "\n".join(
        [
            *(first_queues_table(c.first) + "\n" for c in comparisons if c.first),
            markdown_table(header, rows),
            "",
            *(f"{case}: {doubt}" for case, doubt in doubts if doubt),
            *(of_real_weights if any(c.case.pretrained for c in comparisons) else ()),
            f"Speed-ups are of sampling on {device}, without warm-up; the tiny models' best of "
            f"{rounds}.",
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
