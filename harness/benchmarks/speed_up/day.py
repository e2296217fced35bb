"""Speed Up from nothing over a day of mixed work, and over a plot, with every queue counted."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from comfy.model_patcher import ModelPatcher

from ....cache_backends import similarity
from ....nodes.auto_cache import ApplyAutoCache
from ....nodes.speed_up import SpeedUp
from ....runtime.methods.speed_up.method import SpeedUpConfig
from ....runtime.methods.timing import Timing
from ....runtime.reporting import journal
from ....runtime.sampling.plan import with_method
from ...console import markdown_table, say
from ...demo.sampling import temporary_folders
from ..fidelity.changes import Work
from ..fidelity.subjects import DISTILLED, Subject, subject

NOISE, FIDELITY = "0.01", SpeedUpConfig.fidelity
DAY = (
    *[Work()] * 8,
    *(Work(scale=each) for each in (0.7, 0.7, 1.35, 1.35)),
    *(Work(lora=each) for each in (1.0, 1.0, 0.8, 0.6, 0.6, 1.2)),
    *(Work(20), Work(36), Work(20, "res_multistep"), Work(30, "uni_pc"), Work(24, "dpmpp_2m")),
    *(Work(denoise=each) for each in (0.75, 0.6, 0.6, 0.45)),
    *[Work(is_masked=True)] * 4,
    *[Work(), Work(14, denoise=0.45, scale=1.5)] * 3,  # Each hires pass counts as a picture.
    *[Work(8)] * 6,
    *[Work()] * 2,
)
PLOT = tuple(Work(8, lora=step / 10) for step in range(1, 13))


@dataclass(frozen=True)
class Made:
    picture: np.ndarray
    work: float  # It is evaluations times the latent's values.


def _made(own: Subject, model: ModelPatcher, queues: Sequence[tuple[Work, int]]) -> list[Made]:
    found = []
    for work, seed in queues:
        latent = work.sample(own, with_method(model, Timing()), seed)
        run = journal.current_runs()[-1]
        extra = cast(dict[str, Any], run["cache"] or {}).get("extra_evaluations", 0)
        evaluations = run["calls"] - run["calls_reused"] + extra
        picture = (own.decode(latent) * 255).byte().numpy()
        found.append(Made(picture, evaluations * math.prod(latent.shape)))
    return found


def _row(name: str, plain: list[Made], fast: list[Made]) -> list[str]:
    pairs = zip(plain, fast, strict=True)
    decibels = np.array([min(similarity.psnr(a.picture, b.picture), 99) for a, b in pairs])
    less = sum(each.work for each in plain) / sum(each.work for each in fast)
    figures = "{:.1f} / {:.1f}".format(*np.quantile(decibels, (0.5, 0.1)))
    return [name, f"{less:.2f}x", f"{(decibels >= FIDELITY).sum()} of {len(plain)}", figures]


def measure(name: str, days: Sequence[Sequence[tuple[Work, int]]]) -> list[list[str]]:
    """Speed Up keeps what it has learned from one day to the next."""
    own, rows = subject(name, NOISE).with_sensitive_decoder(), []
    with temporary_folders():
        sped_up = SpeedUp.execute(own.model, cast(Any, own), FIDELITY)[0]
        for number, queues in enumerate(days, 1):
            say(f"{name}, day {number}")
            plain = _made(own, own.model, queues)
            rows.append(_row(f"Speed Up, day {number}", plain, _made(own, sped_up, queues)))
            if number == 1:
                cached = _made(own, ApplyAutoCache.execute(own.model, 2.0)[0], queues)
                ratio = float(rows[0][1].removesuffix("x"))
                fewer = [(replace(w, steps=math.ceil(w.steps / ratio)), s) for w, s in queues]
                rows.append(_row("Auto Cache at 2", plain, cached))
                rows.append(_row("Fewer steps", plain, _made(own, own.model, fewer)))
    return rows


def run_benchmark(seed: int) -> None:
    logging.disable(logging.WARNING)
    first = 10_000 + 1000 * seed
    days = [[(work, first + 100 * day + i) for i, work in enumerate(DAY)] for day in range(2)]
    rows = [["A mixed day", *row] for row in measure("demo-flux", days)]
    plot = [(work, first) for work in PLOT]
    rows += [["Twelve LoRA strengths", *row] for row in measure(DISTILLED, [plot])]
    logging.disable(logging.NOTSET)
    print(markdown_table(["Work", "Method", "Less work", "Met", "Median / tenth percentile"], rows))
