"""The README's plot: Speed Up, core's EasyCache and fewer steps on the real weights."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
from comfy.model_patcher import ModelPatcher
from comfy_extras.nodes_easycache import EasyCacheNode
from matplotlib.figure import Figure

from ....cache_backends import similarity
from ....runtime.methods.timing import Timing
from ....runtime.sampling.plan import with_method
from ...console import markdown_table, say
from ...demo.standins.loaders import with_input_copy
from ..fidelity.cells import HIGHEST_DB
from .steady import QUEUES, Case, Queue, less_work, queue, sped_up, standard_cases

FIDELITIES, THRESHOLDS, STEPS = (40, 35, 30, 25), (0.05, 0.1, 0.2, 2.0), (19, 14, 10, 8, 6)
SPEED_UP = "Speed Up"


@dataclass(frozen=True)
class Point:
    method: str
    setting: str
    less_work: float
    decibels: list[float]

    @property
    def tenth_percentile(self) -> float:
        return float(np.quantile(self.decibels, 0.1))


def measure(case: Case) -> Iterator[Point]:
    """Each setting of Speed Up starts from an empty store, and every queue is counted."""
    subject = case.subject

    def queues(model: ModelPatcher, steps: int = case.setting.steps) -> list[Queue]:
        timed = with_method(model, Timing())
        return [queue(case, timed, index, case.setting.steps / steps) for index in range(QUEUES)]

    def point(method: str, setting: str, fast: list[Queue]) -> Point:
        pairs = zip(plain, fast, strict=True)
        decibels = [min(HIGHEST_DB, similarity.psnr(a.picture, b.picture)) for a, b in pairs]
        ratio = sum(each.calls for each in plain) / sum(each.calls for each in fast)
        return Point(method, setting, less_work(fast) if method == SPEED_UP else ratio, decibels)

    plain = queues(subject.model)
    for fidelity in FIDELITIES:
        yield point(SPEED_UP, f"fidelity {fidelity}", sped_up(replace(case, fidelity=fidelity)))
    for threshold in THRESHOLDS:
        cached = EasyCacheNode.execute(with_input_copy(subject.model), threshold, 0.15, 0.95, False)
        yield point("Core's EasyCache", f"threshold {threshold:g}", queues(cached[0]))
    for steps in STEPS:
        yield point("Fewer steps", f"{steps} steps", queues(subject.model, steps))


def plot(points: list[Point], title: str) -> Figure:
    figure = Figure(figsize=(7.5, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    for method, marker in zip(dict.fromkeys(each.method for each in points), "os^", strict=True):
        own = [(each.less_work, each.tenth_percentile) for each in points if each.method == method]
        width = 2.5 if method == SPEED_UP else 1.2
        axes.plot(*zip(*own, strict=True), marker=marker, label=method, linewidth=width)
    for each in points:
        if each.method == SPEED_UP:
            place = (each.less_work, each.tenth_percentile)
            axes.annotate(
                each.setting, place, (3, 5), textcoords="offset points", size=8, rotation=25
            )
    axes.set(
        xlabel="Times less work", ylabel="PSNR that nine pictures in ten keep (dB)", title=title
    )
    axes.margins(0.1, 0.16)  # The top label needs room.
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def run_benchmark(path: Path, seed: int) -> None:
    case, points = standard_cases(seed)[2], []
    path.parent.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    say(f"Sampling {QUEUES} plain pictures")
    for each in measure(case):
        say(f"{each.method}, {each.setting}")
        points.append(each)
    logging.disable(logging.NOTSET)
    rows = [
        [
            *(each.method, each.setting, f"{each.less_work:.2f}x"),
            *(f"{fmean(each.decibels):.1f}", f"{each.tenth_percentile:.1f}"),
        ]
        for each in points
    ]
    print(markdown_table(["Method", "Setting", "Less work", "Mean", "Tenth percentile"], rows))
    plot(points, "A small real model (CIFAR-10, 32 px), 28 euler steps").savefig(path)
