"""How much work Auto Cache needs, with no profile, for the dB that each rival keeps."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ....cache_backends.auto.placement import LEAST_EVALUATIONS
from ....nodes.auto_cache import ApplyAutoCache
from ....nodes.teacache import ApplyTeaCache
from ....runtime.models.registry import find_family
from ...console import markdown_table, say
from .cells import HIGHEST_DB, Score, easycache, sampled
from .subjects import Setting

# Searches on real FLUX.1-dev found these of 50 steps. The first is among the best of a whole
# search, and the others are BudCache's. They are from "The Golden Path Hypothesis" (Wang, Tang,
# Corti, Cheng, Thiele and Saukh, github.com/nanguoyu/Golden-Path-Hypothesis at 41bc4e7).
PUBLISHED_OF = 50
PUBLISHED = (
    (0, 1, 2, 4, 6, 11, 24, 41, 49),
    (0, 1, 2, 3, 4, 6, 11, 15, 21, 29, 39, 45, 49),
    (0, 1, 2, 3, 5, 6, 7, 11, 13, 14, 16, 17, 20, 23, 28, 32, 37, 41, 44, 46, 49),
)
EASYCACHE_THRESHOLDS, TEACACHE_THRESHOLDS = (0.1, 0.2, 0.6), (0.25, 0.4, 0.8)


def holding(model: ModelPatcher, real: Collection[int]) -> ModelPatcher:
    """Returns a model for one run, which repeats its last velocity between these evaluations."""
    indices, velocity = count(), torch.empty(0)

    def hold(
        executor: WrapperExecutor, x: torch.Tensor, sigma: torch.Tensor, *args: object
    ) -> torch.Tensor:
        nonlocal velocity
        if next(indices) in real:
            velocity = (x - executor(x, sigma, *args)) / float(sigma[0])
        return x - float(sigma[0]) * velocity

    model = model.clone()
    model.add_wrapper_with_key(WrappersMP.PREDICT_NOISE, "holding", hold)
    return model


def _rivals(setting: Setting) -> Iterator[tuple[str, Setting, ModelPatcher]]:
    model = setting.subject.model
    for steps in (setting.steps // 4, setting.steps // 2):
        yield f"{steps} plain steps", replace(setting, steps=max(1, steps)), model
    for threshold in EASYCACHE_THRESHOLDS:
        yield f"EasyCache at {threshold:g}", setting, easycache(model, threshold)
    if setting.steps == PUBLISHED_OF:
        for real in PUBLISHED:
            yield f"Held answers on {len(real)} published steps", setting, holding(model, real)
    if find_family(model.model):
        for threshold in TEACACHE_THRESHOLDS:
            teacache = ApplyTeaCache.execute(model, rel_l1_thresh=threshold)[0]
            yield f"Apply TeaCache at {threshold:g}", setting, teacache


def measure(setting: Setting) -> Iterator[tuple[str, Score, float]]:
    """Yields each rival's name and score, and how many times less work we need for its mean."""
    model = setting.subject.model
    plain = sampled(setting, model)

    @cache
    def ours(budget: int) -> Score:
        faster = ApplyAutoCache.execute(model, setting.steps / budget)[0]
        return sampled(setting, faster).against(plain)

    for name, own_setting, rival in _rivals(setting):
        theirs = sampled(own_setting, rival).against(plain)
        # Where forecasts fail, a small budget takes more work than a larger one.
        enough, short = Score(HIGHEST_DB, HIGHEST_DB, 1, 1), []
        for budget in range(LEAST_EVALUATIONS, setting.steps):
            if setting.steps / budget <= enough.work_ratio:
                break
            if ours(budget).psnr < theirs.psnr:
                short.append(ours(budget))
            elif ours(budget).work_ratio > enough.work_ratio:
                enough = ours(budget)
        flanking = [*[s for s in short if s.work_ratio > enough.work_ratio][-1:], enough]
        decibels, works = [s.psnr for s in flanking], [1 / s.work_ratio for s in flanking]
        work = np.interp(theirs.psnr, decibels, works)
        yield name, theirs, 1 / (theirs.work_ratio * float(work))


def run_benchmark(settings: Sequence[Setting]) -> None:
    logging.disable(logging.WARNING)
    rows = []
    for setting in settings:
        say(str(setting))
        rows += [[str(setting), name, str(s), f"{less:.2f}x"] for name, s, less in measure(setting)]
    logging.disable(logging.NOTSET)
    print(markdown_table(["Setting", "Rival", "Its dB", "We need less work by"], rows))
    print(f"\nAuto Cache keeps at least {LEAST_EVALUATIONS} evaluations, which bounds its lead.")
