"""One setting of the fidelity benchmark: Auto Cache, fewer steps and EasyCache at equal work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from comfy_extras.nodes_easycache import EasyCacheNode

from ....cache_backends.auto.config import AutoCacheConfig
from ....nodes.auto_cache import ApplyAutoCache
from ....runtime.methods.auto_cache import AutoCacheMethod
from ....runtime.methods.cache import with_cache
from ....runtime.methods.timing import Timing
from ....runtime.reporting import journal
from ....runtime.reporting.ratios import work_ratio
from ....runtime.sampling.plan import with_method
from ...demo.sampling import sample
from ...demo.standins.loaders import with_input_copy
from .profiles import learned_profile
from .subjects import Setting

HIGHEST_DB = 60.0  # about what rounding to 8 bits costs, so that no mean rests on equal pictures
EASYCACHE_THRESHOLDS = (0.2, 0.6, 2.0)


@dataclass(frozen=True)
class Score:
    psnr: float
    tenth_percentile: float
    work_ratio: float  # It is the plain run's model calls, over these.
    detail: float  # PSNR rewards blur, so this is the share of the plain pictures' that is kept.

    def __str__(self) -> str:
        decibels = f"{self.psnr:.1f} / {self.tenth_percentile:.1f}"
        return f"{decibels} ({self.work_ratio:.2f}x, {self.detail:.2f})"


@dataclass(frozen=True)
class Cell:
    setting: Setting
    speedup: float
    adds_noise: bool
    auto_cache: Score
    fewer_steps: Score
    easycache: Score | None
    profile: Score | None = None
    # The default policy computes more than it was asked to where its forecasts fail.
    profile_at_same_work: Score | None = None
    fewer_steps_as_profile: Score | None = None

    @property
    def margin(self) -> float:
        return self.auto_cache.psnr - self.fewer_steps.psnr

    @property
    def profile_margin(self) -> float:
        """Over the default policy, at the work that that did."""
        return (self.profile_at_same_work or self.auto_cache).psnr - self.auto_cache.psnr


@dataclass(frozen=True)
class Sampled:
    pictures: torch.Tensor
    calls: int
    message: str
    share_of_blocks: float = 1.0  # A block cache's calls run only this share of their blocks.

    def against(self, plain: "Sampled") -> Score:
        errors = (self.pictures - plain.pictures).square().flatten(1).mean(1).nan_to_num(1)
        decibels = (-10 * errors.log10()).clamp(max=HIGHEST_DB)
        figures = float(decibels.mean()), float(decibels.quantile(0.1))
        work = self.calls * self.share_of_blocks
        return Score(*figures, plain.calls / work, self.detail() / plain.detail())

    def detail(self) -> float:
        """Returns the spread of the pictures' Laplacian. They are (..., rows, columns, 3)."""
        down, across = self.pictures.diff(2, dim=-3), self.pictures.diff(2, dim=-2)
        return float((down[..., 1:-1, :] + across[..., 1:-1, :, :]).nan_to_num().std())


def sampled(setting: Setting, model: ModelPatcher) -> Sampled:
    job, calls = setting.subject, []

    def counted(executor: WrapperExecutor, *args: Any, **kwargs: Any) -> torch.Tensor:
        calls.append(1)
        return executor(*args, **kwargs)

    model = model.clone()
    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "counted", counted)  # inside EasyCache's
    latent = sample(
        with_method(model, Timing()),
        job.latent,
        setting.steps,
        job.conditioning(),
        job.conditioning(negative=True),
        seed=setting.seed,
        cfg=job.cfg,
        sampler=setting.sampler,
        scheduler=setting.scheduler,
    )
    run = journal.current_runs()[-1]
    message = run["cache"]["message"] if run["cache"] else ""
    share = 1.0
    if run["cache"] and len(calls) == run["calls"]:
        share = 1 / work_ratio([run])
    return Sampled(job.decode(latent), len(calls), message, share)


def easycache(model: ModelPatcher, threshold: float) -> ModelPatcher:
    return EasyCacheNode.execute(with_input_copy(model), threshold, 0.15, 0.95, False)[0]


def fewer_steps(setting: Setting, plain: Sampled, calls: int) -> Score:
    """At `calls` model calls. Where no step count makes that many, interpolated."""

    @cache
    def run(steps: int) -> Sampled:
        return sampled(replace(setting, steps=steps), setting.subject.model)

    steps = max(2, setting.steps * calls // plain.calls)
    while run(steps).calls < calls:
        steps += 1
    flanking = [run(steps)] if run(steps).calls == calls else [run(steps - 1), run(steps)]
    figures = zip(*(vars(r.against(plain)).values() for r in flanking), strict=True)
    score = Score(*(float(np.interp(calls, [r.calls for r in flanking], f)) for f in figures))
    return replace(score, work_ratio=plain.calls / calls)


def measure(
    setting: Setting, speedups: Sequence[float], with_easycache: bool = True, learn: bool = False
) -> list[Cell]:
    model = setting.subject.model
    plain = sampled(setting, model)
    thresholds = EASYCACHE_THRESHOLDS if with_easycache else ()
    rivals = [sampled(setting, easycache(model, threshold)) for threshold in thresholds]
    cells = []
    for speedup in speedups:
        ours = sampled(setting, with_cache(model, AutoCacheMethod(AutoCacheConfig(speedup))))
        nearest = min(rivals, key=lambda run: abs(run.calls - ours.calls), default=None)
        cells.append(
            Cell(
                setting,
                speedup,
                "adds fresh noise" in ours.message,
                ours.against(plain),
                fewer_steps(setting, plain, ours.calls),
                nearest.against(plain) if nearest else None,
            )
        )
    return _with_profile(setting, plain, cells) if learn and not cells[0].adds_noise else cells


def _with_profile(setting: Setting, plain: Sampled, cells: list[Cell]) -> list[Cell]:
    job, scored = setting.subject, []
    with learned_profile(setting, job) as name:

        def run(speedup: float) -> Sampled:
            return sampled(setting, ApplyAutoCache.execute(job.model, max(1, speedup), name)[0])

        for cell in cells:
            ours = run(cell.speedup)
            score = same = ours.against(plain)
            fewer = cell.fewer_steps
            if score.work_ratio != cell.auto_cache.work_ratio:
                same = run(cell.auto_cache.work_ratio).against(plain)
                fewer = fewer_steps(setting, plain, ours.calls)
            scored.append(
                replace(
                    cell, profile=score, profile_at_same_work=same, fewer_steps_as_profile=fewer
                )
            )
    return scored
