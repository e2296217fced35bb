"""Records a model's trial table: many ways of sampling the same pictures, in many kinds of work."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch

from ....cache_backends.deciding.learned import Learned
from ....cache_backends.deciding.records import FastKind, Recipe, Settings
from ....runtime.blocks.memory import MemoryPlan
from ....runtime.methods.checks.check import Check
from ....runtime.methods.checks.conditions import conditions_of, settings_of
from ....runtime.methods.checks.recipes import RecipeRun
from ....runtime.methods.learn_profile import learned_by
from ....runtime.options import Options
from ....runtime.sampling.job import SamplingJob
from ....runtime.sampling.method import Evaluation, Method, MethodRun, SampleAgain, Sampled
from ....runtime.sampling.plan import with_method
from ...console import say
from ..fidelity.changes import Work
from ..fidelity.subjects import DISTILLED, Subject, subject

# Each kind of work comes with its number of pictures.
WORKS = {
    "usual": (Work(), 16),
    "smaller": (Work(scale=0.7), 6),
    "lora": (Work(lora=1), 6),
    "uni_pc": (Work(30, "uni_pc"), 10),
    "res_multistep": (Work(20, "res_multistep", "beta"), 6),
    "ancestral": (Work(20, "euler_ancestral"), 8),
    "img2img": (Work(20, denoise=0.6), 8),
    "mask": (Work(is_masked=True), 6),
    "hires": (Work(14, denoise=0.45, scale=1.4), 6),
    "8 steps": (Work(8), 16),
    "8 lora": (Work(8, lora=1), 6),
    "8 res": (Work(8, "res_multistep"), 8),
    "4 steps": (Work(4), 8),
    "cfg": (Work(16, "heun", cfg_scale=1.5), 6),
    "first half": (Work(30, last_step=15), 6),
}
ON_REAL_WEIGHTS = {"usual": 10, "img2img": 4, "8 steps": 16, "8 res": 8}  # They are slow.
PROFILE_PICTURES = 2

Row = dict[str, object]


@dataclass(frozen=True)
class _Recording(Method):
    slot = "recording"

    subject: Subject
    rows: list[Row] = field(default_factory=list)
    profiles: list[Learned] = field(default_factory=lambda: [Learned()])

    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> MethodRun:
        return _RecordingRun(self, job)


class _RecordingRun(MethodRun):
    samples_again = True

    def __init__(self, method: _Recording, job: SamplingJob) -> None:
        self._method, self._job, conditions = method, job, conditions_of(job)
        self._settings = settings = settings_of(job, conditions)
        self._entry = method.profiles[-1].fitting(conditions)
        plain = RecipeRun(job, Recipe(kind="plain", evaluations=settings.evaluations))
        self._check = Check(job, plain, settings, "")

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        return self._check.first.evaluate(evaluation, x, options)

    def after_sampling(self, first: Sampled, sample_again: SampleAgain) -> None:
        check, method, entry, settings = self._check, self._method, self._entry, self._settings
        check.begin(first)
        roughness = np.array(entry.roughness) if entry and entry.roughness else None
        for number, recipe in enumerate(_recipes(settings, has_profile=entry is not None)):
            own = entry if recipe.kind == "profile" else None
            nudges = number == 0 and roughness is None and not settings.adds_noise
            check.attempt(recipe, sample_again, settings.evaluations**2, own, nudges)
        is_young = entry is None or entry.pictures < PROFILE_PICTURES
        can_learn = is_young and not settings.adds_noise
        if can_learn and (new := learned_by(check, self._job, "", roughness)):
            method.profiles.append(method.profiles[-1].with_entry(new))
        method.rows.extend(self._rows())

    def _rows(self) -> list[Row]:
        check, own, count = self._check, self._method.subject, self._settings.evaluations
        described = self._settings.model_dump(exclude={"model", "magnifies_misses"})
        rows: dict[RecipeRun, Row] = {
            run: described
            | {"kind": run.recipe.kind, "budget": run.recipe.evaluations, "spent": run.evaluations}
            | {"forecast_db": run.forecast_db}
            for run in check.results
            if run is not check.first
        }
        decoders = {"own": own, "sensitive": own.with_sensitive_decoder()}
        for name, vae in decoders.items():
            for row, score in zip(rows.values(), check.scores(cast(Any, vae)), strict=True):
                row |= {name: score.decibels[0], f"{name}_detail": score.detail}
        halves = [
            r for r in rows if (r.recipe.kind, r.recipe.evaluations) == ("default", count // 2)
        ]
        if halves and count >= 18 and not self._settings.adds_noise:
            lower = [run for run in rows if run.recipe.evaluations < count // 2]
            check.best = halves[0]
            check.results = {run: check.results[run] for run in (*lower, check.best)}
            for name, vae in decoders.items():
                for run, score in zip(lower, check.scores(cast(Any, vae)), strict=True):
                    rows[run][f"{name}_half"] = score.decibels[0]
        return list(rows.values())


def _recipes(settings: Settings, has_profile: bool) -> Iterator[Recipe]:
    count, kinds = settings.evaluations, list[FastKind](["default"])
    for kind in [*kinds, "profile"] if has_profile else kinds:
        shares: tuple[float, ...] = (0.11, 0.16, 0.24, 0.35)
        if settings.adds_noise:
            shares = (0.3, 0.5, 0.75)
        elif count <= 16:
            shares = (0.25, 0.38, 0.5, 0.75) if count > 8 else (0.38, 0.5, 0.63, 0.75, 0.88)
        elif kind == "default":
            shares += (0.5, 0.75)
        budgets = {min(max(2, round(share * count - 1e-6)), count - 1) for share in shares}
        yield from (Recipe(kind=kind, evaluations=each) for each in sorted(budgets))


def record(table: str) -> Iterator[Row]:
    name, roughness = table.split()
    own = subject(name, roughness)
    own = own.at_side(32) if name.startswith("mixture") else own
    model = with_method(own.model, method := _Recording(own))
    for number, (kind, (work, count)) in enumerate(WORKS.items()):
        if name.startswith("cifar10") or name in ("large-flow", "large-eps"):
            count = ON_REAL_WEIGHTS.get(kind, 0)
        if (work.lora and not name.startswith("demo")) or (name == DISTILLED and work.steps > 8):
            continue
        say(f"{table}: {kind}")
        for seed in range(100 * number, 100 * number + count):
            work.sample(own, model, seed)
            yield from ({"table": table, "work": kind, "picture": seed} | r for r in method.rows)
            method.rows.clear()
