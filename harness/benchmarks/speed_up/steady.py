"""Speed Up from nothing: forty queues of one picture, with every queue counted."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from comfy.model_patcher import ModelPatcher

from ....cache_backends import similarity
from ....nodes.speed_up import SpeedUp
from ....runtime.reporting import journal
from ...console import markdown_table, say
from ...demo.sampling import sample, temporary_folders
from ..fidelity.subjects import DISTILLED, Setting, Subject

QUEUES, LEAST_MET, FIRST_SEED, NOISE = 40, 34, 5000, "0.01"
STEADY_QUEUES = 10  # A case that varies does so after these.


@dataclass(frozen=True)
class Case:
    setting: Setting
    fidelity: float
    is_sensitive: bool = False  # Its decoder gives the scale of real models.
    least_speedup: float = 0.0
    least_later: float = 0.0  # It is for the second half of the queues.
    switch: int | None = None  # A second sampler takes over at this step, as Wan 2.2's does.
    varies: bool = False

    @property
    def subject(self) -> Subject:
        subject = self.setting.subject
        subject = subject.at_side(32) if self.setting.model.startswith("mixture") else subject
        return subject.with_sensitive_decoder() if self.is_sensitive else subject

    def __str__(self) -> str:
        if self.varies:
            return f"{self.setting}, then other denoise or steps"
        return f"{self.setting}, two experts" if self.switch else str(self.setting)


def standard_cases(seed: int) -> list[Case]:
    def setting(model: str, sampler: str, steps: int) -> Setting:
        return Setting(model, "simple", sampler, steps, seed, NOISE)

    real, flux = (setting(model, "euler", 28) for model in ("cifar10-flow", "demo-flux"))
    wan = setting("demo-wan", "uni_pc", 30)
    return [
        *(Case(each, 25, True, 1.9, 2.3) for each in (real, flux)),
        *(Case(each, 30, False, 3.5) for each in (real, flux)),
        Case(setting(DISTILLED, "euler", 8), 22, True, 1.3),
        Case(setting("cifar10-flow", "res_multistep", 8), 30, False, 1.35),
        Case(wan, 30, False, 2.3),
        Case(wan, 30, False, 1.8, switch=15),
        Case(flux, 30, False, 2, varies=True),
    ]


@dataclass(frozen=True)
class Queue:
    picture: np.ndarray
    reports: list[dict[str, Any]]
    calls: int  # It counts the model calls that the delivered picture took.

    @property
    def spent(self) -> int:
        return sum(each["evaluations"] + each["extra_evaluations"] for each in self.reports)

    @property
    def plain(self) -> int:
        return sum(each["plain_evaluations"] for each in self.reports)


def queue(case: Case, model: ModelPatcher, index: int, fewer: float = 1.0) -> Queue:
    """Samples the case's picture of this number, with `fewer` times fewer steps."""
    setting, seed = case.setting, FIRST_SEED + 100 * case.setting.seed + index
    subject, steps, draw = case.subject.with_prompt(seed), setting.steps, random.Random(seed)
    texts = subject.conditioning(), subject.conditioning(negative=True)
    cfg = 6 if setting.model == "demo-wan" else subject.cfg
    how, latent = (*texts, seed, cfg, setting.sampler, setting.scheduler), subject.latent
    stages: list[dict[str, Any]] = [{}]
    if case.switch:
        switch = round(case.switch / fewer)
        stages = [{"last_step": switch}, {"start_step": switch, "disable_noise": True}]
    elif case.varies and index >= STEADY_QUEUES and index % 2:
        steps = draw.randint(12, 40)
    elif case.varies and index >= STEADY_QUEUES:
        latent = sample(subject.model, latent, 8, *texts, seed + QUEUES)
        stages = [{"denoise": round(draw.uniform(0.3, 0.9), 2)}]
    journal.current_runs()
    for stage in stages:
        latent = sample(model, latent, max(1, round(steps / fewer)), *how, **stage)
    runs = journal.current_runs()
    reports = [cast(dict[str, Any], run["cache"]) for run in runs]
    calls = sum(run["calls"] - run["calls_reused"] for run in runs)
    pictures = (subject.decode(latent) * 255).byte()
    return Queue(pictures.reshape(-1, *pictures.shape[-3:]).numpy(), reports, calls)


def less_work(queues: Sequence[Queue]) -> float:
    return sum(each.plain for each in queues) / sum(each.spent for each in queues)


@dataclass(frozen=True)
class Result:
    case: Case
    queues: list[Queue]
    decibels: list[float]
    fewer_steps: list[float]  # They do the same work in all.

    @property
    def counted(self) -> list[Queue]:
        return self.queues[STEADY_QUEUES:] if self.case.varies else self.queues

    @property
    def met(self) -> int:
        return sum(each >= self.case.fidelity for each in self.decibels)

    @property
    def most_over(self) -> float:
        """It is how many plain runs the running total has been over plain sampling."""
        return float(np.cumsum([each.spent / each.plain - 1 for each in self.queues]).max())

    @property
    def is_on_target(self) -> bool:
        later = less_work(self.queues[len(self.queues) // 2 :])
        is_fast = (
            less_work(self.counted) >= self.case.least_speedup and later >= self.case.least_later
        )
        return is_fast and self.met >= LEAST_MET * len(self.queues) / QUEUES


def sped_up(case: Case, queues: int = QUEUES) -> list[Queue]:
    with temporary_folders():
        model = SpeedUp.execute(case.subject.model, cast(Any, case.subject), case.fidelity)[0]
        return [queue(case, model, index) for index in range(queues)]


def measure(case: Case, queues: int = QUEUES) -> Result:
    fast, model = sped_up(case, queues), case.subject.model
    plain = [queue(case, model, index) for index in range(queues)]
    fewer = [queue(case, model, index, max(1, less_work(fast))) for index in range(queues)]
    ours, rivals = (
        [min(similarity.psnr(a.picture, b.picture), 99) for a, b in zip(plain, side, strict=True)]
        for side in (fast, fewer)
    )
    return Result(case, fast, ours, rivals)


def drawn_cases(settings: Sequence[Setting]) -> list[Case]:
    """Takes the two decoders in turn, each at the fidelity that its standard cases have."""
    return [Case(each, 30 if i % 2 else 25, i % 2 == 0) for i, each in enumerate(settings)]


def run_benchmark(cases: Sequence[Case]) -> bool:
    """Prints a table, and returns whether the promise and the speeds were kept."""
    logging.disable(logging.WARNING)
    results = []
    for index, case in enumerate(cases, 1):
        say(f"[{index}/{len(cases)}] {case}")
        results.append(measure(case))
    logging.disable(logging.NOTSET)
    header = ["Work", "Decoder", "fidelity", "Less work / in the last 20", "Met"]
    header += ["Median / tenth percentile of the last 20", "Fewer steps", "First / dearest queue"]
    print(markdown_table([*header, "Most over plain"], list(map(_row, results))))
    met, count = sum(each.met for each in results), QUEUES * len(results)
    print(f"\n{met} of {count} pictures met their fidelity.")
    return met >= 0.9 * count and all(r.is_on_target for r in results if r.case.least_speedup)


def _row(result: Result) -> list[str]:
    def figures(decibels: list[float]) -> str:
        return "{:.1f} / {:.1f}".format(*np.quantile(decibels[QUEUES // 2 :], (0.5, 0.1)))

    costs = [each.spent / each.plain for each in result.queues]
    return [
        str(result.case),
        "Sensitive" if result.case.is_sensitive else "Own",
        f"{result.case.fidelity:g}",
        f"{less_work(result.counted):.2f}x / {less_work(result.queues[QUEUES // 2 :]):.2f}x",
        str(result.met),
        *map(figures, (result.decibels, result.fewer_steps)),
        f"{costs[0]:.2f} / {max(costs):.2f}",
        f"{max(0, result.most_over):.2f}",
    ]
