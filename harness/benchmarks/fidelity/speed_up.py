"""Speed Up from nothing: ten queues of one picture, and then other seeds and prompts."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch
from comfy.model_patcher import ModelPatcher

from ....cache_backends import similarity
from ....nodes.speed_up import SpeedUp
from ....runtime.reporting import journal
from ...console import markdown_table, say
from ..sampling import sample, temporary_folders
from .subjects import Setting, Subject

FIRST_QUEUES, PICTURES, FIRST_SEED = 10, 24, 5000


@dataclass(frozen=True)
class Job:
    setting: Setting
    fidelity: float
    least_speedup: float = 1.0
    switch: int | None = None  # A second sampler takes over at this step, as Wan 2.2's does.

    def __str__(self) -> str:
        return f"{self.setting}{', two experts' * bool(self.switch)}"


def standard_jobs(seed: int) -> list[Job]:
    wan = Setting("demo-wan", "simple", "uni_pc", 30, seed)
    return [
        Job(Setting("cifar10-flow", "simple", "euler", 28, seed), 30, 4.5),
        Job(Setting("cifar10-flow", "simple", "res_multistep", 8, seed), 30, 1.6),
        Job(Setting("demo-flux", "simple", "euler", 28, seed), 35, 3.5),
        Job(Setting("demo-flux", "simple", "euler", 28, seed, "0.1"), 30, 2.4),
        Job(wan, 30, 2.5),
        Job(wan, 30, 2, switch=15),
    ]


@dataclass(frozen=True)
class Queue:
    pictures: np.ndarray
    reports: list[dict[str, Any]]
    calls: int  # It counts the model calls that were computed.

    @property
    def work(self) -> float:
        """It is the share of the plain run's evaluations that the queue took."""
        spent = sum(each["evaluations"] + each["extra_evaluations"] for each in self.reports)
        return float(spent / sum(each["plain_evaluations"] for each in self.reports))


def queue(job: Job, model: ModelPatcher, subject: Subject, seed: int) -> Queue:
    setting, latent = job.setting, subject.latent
    stages: list[dict[str, Any]] = [{}]
    if job.switch:
        stages = [{"last_step": job.switch}, {"start_step": job.switch, "disable_noise": True}]
    positive, negative = subject.conditioning(), subject.conditioning(negative=True)
    journal.current_runs()
    for stage in stages:
        how = (seed, subject.cfg, setting.sampler, setting.scheduler)
        latent = sample(model, latent, setting.steps, positive, negative, *how, **stage)
    runs = journal.current_runs()
    reports = [cast(dict[str, Any], run["cache"]) for run in runs]
    calls = sum(run["calls"] - run["calls_reused"] for run in runs)
    pictures = (subject.decode(latent) * 255).byte()
    return Queue(pictures.reshape(1, -1, *pictures.shape[-3:]).numpy(), reports, calls)


@dataclass(frozen=True)
class Result:
    job: Job
    first: list[Queue]
    later: list[Queue]
    decibels: list[float]

    @property
    def speedup(self) -> float:
        return 1 / fmean(each.work for each in self.later)

    @property
    def misses(self) -> list[Queue]:
        pairs = zip(self.later, self.decibels, strict=True)
        return [each for each, decibels in pairs if decibels < self.job.fidelity]


def measure(job: Job, pictures: int = PICTURES, first_queues: int = FIRST_QUEUES) -> Result:
    subject, seed = job.setting.subject, FIRST_SEED + 100 * job.setting.seed

    def one(texts: torch.Tensor, index: int) -> Subject:
        return replace(subject, latent=subject.latent[:1], text=texts[index % len(texts)][None])

    with temporary_folders():
        model = SpeedUp.execute(subject.model, cast(Any, subject), job.fidelity)[0]
        first = [
            queue(job, model, one(subject.other_text, i), seed + i) for i in range(first_queues)
        ]
        cases = [(one(subject.text, i), seed + 50 + i) for i in range(pictures)]
        later = [queue(job, model, *case) for case in cases]
    plain = (queue(job, subject.model, *case).pictures[0] for case in cases)
    decibels = (similarity.psnr(a, b.pictures[0]) for a, b in zip(plain, later, strict=True))
    return Result(job, first, later, [min(each, 99) for each in decibels])


def run_benchmark(jobs: Sequence[Job]) -> bool:
    """Prints a table, and returns whether the promise and the speeds were kept."""
    logging.disable(logging.WARNING)
    results = []
    for index, job in enumerate(jobs, 1):
        say(f"[{index}/{len(jobs)}] {job}")
        results.append(measure(job))
    logging.disable(logging.NOTSET)
    header = ["Job", "fidelity", "Less work", "Met", "Mean / tenth percentile", "Plan"]
    print(markdown_table([*header, "Dearest queue", "First ten"], list(map(_row, results))))
    misses, count = [q for r in results for q in r.misses], PICTURES * len(results)
    warned = sum(any(report["warning"] for report in each.reports) for each in misses)
    print(f"\n{count - len(misses)} of {count} pictures met it. {warned} others got a warning.")
    is_fast = all(round(result.speedup, 2) >= result.job.least_speedup for result in results)
    return is_fast and len(misses) <= count / 10


def _row(result: Result) -> list[str]:
    return [
        str(result.job),
        f"{result.job.fidelity:g}",
        f"{result.speedup:.2f}x",
        f"{len(result.later) - len(result.misses)} of {len(result.later)}",
        f"{fmean(result.decibels):.1f} / {np.quantile(result.decibels, 0.1):.1f}",
        ", ".join(report["used"] for report in result.later[0].reports),
        f"{max(each.work for each in result.first):.2f}x",
        f"{fmean(each.work for each in result.first):.0%}",
    ]
