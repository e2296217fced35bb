"""Draws settings from models x schedulers x samplers x step counts, and measures each.

The whole grid would take weeks, and a fixed part of it could be tuned to. So a seed draws both the
settings and the noise, and every scheduler and sampler takes its turn.
"""

import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, TypeVar

import comfy.samplers

from ...console import say
from ...errors import HarnessError
from .cells import Cell, measure
from .report import LARGEST_LOSS, profile_report, report
from .roughness import ROUGHNESSES
from .subjects import BUILDERS, DISTILLED, Setting, subject

STEPS, SPEEDUPS = (4, 6, 8, 10, 12, 20, 24, 30, 40, 50), (2.0, 3.0, 4.0)
Item = TypeVar("Item")


@dataclass(frozen=True)
class Axes:
    models: Sequence[str]
    schedulers: Sequence[str]
    samplers: Sequence[str]
    steps: Sequence[int]
    roughnesses: Sequence[str]
    side: int | None = None  # It is the large models'.

    @classmethod
    def chosen(
        cls,
        models: Sequence[str] | None = None,
        schedulers: Sequence[str] | None = None,
        samplers: Sequence[str] | None = None,
        steps: Sequence[int] | None = None,
        roughnesses: Sequence[str] | None = None,
        side: int | None = None,
    ) -> "Axes":
        """An axis that is not given has all its values, but with `steps` the models are smooth."""
        # dpm_adaptive takes no step count, so it has no fewer steps to be compared with.
        core = [name for name in comfy.samplers.SAMPLER_NAMES if name != "dpm_adaptive"]
        usual = [name for name in BUILDERS if name != DISTILLED]
        return cls(
            _among("model", models, list(BUILDERS)) if models else usual,
            _among("scheduler", schedulers, comfy.samplers.SCHEDULER_NAMES),
            _among("sampler", samplers, core),
            steps or STEPS,
            _among("roughness", roughnesses or (["0"] if steps else None), ROUGHNESSES),
            side,
        )

    def draw(self, count: int, seed: int) -> list[Setting]:
        """`count` settings for each model, or all that there are."""
        generator = random.Random(seed)
        axes = (self.schedulers, self.samplers, self.steps, [seed], self.roughnesses)
        if len(everything := list(product(*axes))) <= count:
            return [self._setting(model, *row) for model in self.models for row in everything]
        schedulers, samplers = _turns(self.schedulers, generator), _turns(self.samplers, generator)
        steps, rough = _turns(self.steps, generator), _turns(self.roughnesses, random.Random(seed))
        return [
            self._setting(model, next(schedulers), next(samplers), next(steps), seed, next(rough))
            for model in self.models
            for _ in range(count)
        ]

    def _setting(self, model: str, *row: Any) -> Setting:
        return replace(Setting(model, *row), side=self.side if model.startswith("large") else None)


def _among(axis: str, wanted: Sequence[str] | None, known: Sequence[str]) -> Sequence[str]:
    for name in wanted or ():
        if name not in known:
            raise HarnessError(f"--{axis} {name!r} is not one of: {', '.join(known)}.")
    return wanted or known


def _turns(values: Sequence[Item], generator: random.Random) -> Iterator[Item]:
    while True:
        yield from generator.sample(values, len(values))


def run_benchmark(
    axes: Axes, speedups: Sequence[float] | None, count: int, seed: int, learn: bool
) -> bool:
    """Prints tables, and returns whether no deterministic cell lost to its rival."""
    if speedups and not all(speedup >= 1 for speedup in speedups):
        raise HarnessError("--speedup must be 1 or more.")
    for model in axes.models:  # a failed download should not come after an hour's work
        subject(model)
    logging.disable(logging.WARNING)
    cells: list[Cell] = []
    settings = axes.draw(count, seed)
    try:
        for index, setting in enumerate(settings, 1):
            say(f"[{index}/{len(settings)}] {setting}")
            cells += measure(setting, speedups or SPEEDUPS, with_easycache=not learn, learn=learn)
    finally:
        logging.disable(logging.NOTSET)
    if learn:
        print(profile_report(cells))
        return all(cell.profile_margin >= -LARGEST_LOSS for cell in cells)
    print(report(cells))
    return all(cell.adds_noise or cell.margin >= -LARGEST_LOSS for cell in cells)
