"""Records a model's trial table: many ways of sampling the same pictures, under many jobs."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from ....cache_backends.learning.records import Kind, Recipe, Score
from ....cache_backends.profiles.own_sigmas import can_refine
from ....cache_backends.profiles.stored import StoredEntry
from ....runtime.blocks.memory import MemoryPlan
from ....runtime.methods.learning.audit import Audit
from ....runtime.methods.learning.conditions import conditions_of, job_of, picture_of
from ....runtime.options import Options
from ....runtime.sampling.job import SamplingJob
from ....runtime.sampling.method import Evaluation, Method, MethodRun, SampleAgain, Sampled
from ....runtime.sampling.plan import with_method
from ...console import say
from ..fidelity.subjects import DISTILLED, Subject, subject
from ..sampling import sample

PROMPTS, SEEDS = 5, 2
SAMPLERS = ("res_multistep", "uni_pc", "dpmpp_2m", "heun", "euler_ancestral", "euler_ancestral")
CHANGES = ("steps", "denoise", "mask", "size", "cfg", "first half", "scheduler")
SHARES: dict[Kind, tuple[float, ...]] = {
    "profile": (0.14, 0.2, 0.3, 0.4),
    "default": (0.22, 0.35, 0.5),
    "shorter": (0.3,),
}


@dataclass(frozen=True)
class _Recording(Method):
    slot = "recording"

    subject: Subject
    scores: dict[str, list[Score]]  # They are listed by decoder.
    entries: list[StoredEntry] = field(default_factory=list)

    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> MethodRun:
        return _RecordingRun(self, job)


class _RecordingRun(MethodRun):
    samples_again = True

    def __init__(self, method: _Recording, job: SamplingJob) -> None:
        self._method, self._job = method, job
        self._picture = picture_of(job, job_of(job, conditions_of(job)), 0)
        self._entry = method.entries[-1] if method.entries else None
        self._audit = Audit(job, self._picture.recipe, self._entry)

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        return self._audit.first.evaluate(evaluation, x, options)

    def after_sampling(self, first: Sampled, sample_again: SampleAgain) -> None:
        audit, method, count = self._audit, self._method, self._picture.job.evaluations
        audit.begin(first)
        for recipe in self._recipes():
            audit.attempt(recipe, sample_again, 10 * count)
        audit.end(conditions_of(self._job))
        if new := audit.learned:
            method.entries.append(StoredEntry.of(self._entry.entry() + new if self._entry else new))
        half = Recipe(kind="default", evaluations=count // 2)
        halves = [run for run in audit.results if run.recipe == half and not run.failure]
        decoders = {"own": method.subject, "sensitive": method.subject.with_sensitive_decoder()}
        for reference in [audit.first, *halves * (count >= 18)]:
            audit.best = reference
            for name, vae in decoders.items():
                method.scores[name] += audit.scores(cast(Any, vae), self._picture)
            audit.results = {
                run: latent
                for run, latent in audit.results.items()
                if run in halves or run.recipe.evaluations < half.evaluations
            }

    def _recipes(self) -> Iterator[Recipe]:
        job, rehearsal = self._picture.job, self._job.rehearsal
        count, entry = job.evaluations, self._entry
        for kind, shares in SHARES.items():
            is_possible = {"profile": entry, "shorter": can_refine(rehearsal.schedule)}
            if kind == "default" or (is_possible[kind] and not job.adds_noise):
                stretch = 1 if count >= 18 and not job.adds_noise else 1.5 if count > 11 else 2
                budgets = {min(max(2, int(each * stretch * count)), count - 1) for each in shares}
                name = entry.name if entry and kind == "profile" else None
                yield from (Recipe(kind=kind, evaluations=b, entry=name) for b in sorted(budgets))


def _jobs(name: str, generator: random.Random) -> Iterator[dict[str, Any]]:
    """Yields three families, each a job and three that differ from it in one thing."""
    steps = [8, 6, 4] if name == DISTILLED else [28, 8, generator.choice((4, 12, 16, 20, 40))]
    samplers = ["euler", generator.choice(SAMPLERS[:3]), generator.choice(SAMPLERS)]
    for count, sampler in zip(steps, generator.sample(samplers, 3), strict=True):
        yield (base := {"steps": count, "sampler": sampler})
        for change in generator.sample(CHANGES, 3):
            changes: dict[str, dict[str, Any]] = {
                "steps": {"steps": max(4, round(count * generator.choice((0.7, 1.4))))},
                "denoise": {"denoise": generator.choice((0.4, 0.6, 0.8))},
                "first half": {"steps": 2 * count, "last_step": count},
                "scheduler": {"scheduler": generator.choice(("beta", "sgm_uniform"))},
            }
            yield base | changes.get(change, {change: True})


def record(name: str, roughness: str) -> dict[str, list[Score]]:
    generator, base = random.Random(f"{name} {roughness}"), subject(name, roughness)
    base = base.at_side(32) if name.startswith("mixture") else base
    scores: dict[str, list[Score]] = {"own": [], "sensitive": []}
    for number, job in enumerate(map(dict, _jobs(name, generator))):
        say(f"{name}, {roughness}: {job}")
        side = base.latent.shape[-1]
        own = base.at_side({32: 16}.get(side, 8)) if job.pop("size", False) else base
        job["cfg"] = own.cfg * (1.5 if "cfg" in job and own.cfg > 1 else 1)
        if job.pop("mask", False):
            job["noise_mask"] = torch.zeros(1, 1, side, side)
            job["noise_mask"][..., : side // 2, : side // 2] = 1
        model = with_method(own.model, _Recording(own, scores))
        for index in range(PROMPTS * SEEDS):
            one, seed = own.with_prompt(2 * number + index % PROMPTS), 100 * number + index
            texts, latent = (one.conditioning(), one.conditioning(negative=True)), one.latent
            if "denoise" in job or "noise_mask" in job:
                latent = sample(one.model, latent, 8, *texts, seed=-seed - 1, cfg=one.cfg)
            sample(model, latent, positive=texts[0], negative=texts[1], seed=seed, **job)
    return scores
