"""Learn Auto Cache Profile: audits every picture against the plain run, and adds to a file."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE

from ....cache_backends.auto.placement import least_evaluations
from ....cache_backends.learning.choosing import Chooser
from ....cache_backends.learning.learned import Learned
from ....cache_backends.learning.records import Recipe
from ....cache_backends.profiles.profile import DoesNotFit
from ...blocks.memory import MemoryPlan
from ...options import Options
from ...reporting.events import show_activity
from ...reporting.records import MethodReport, Note, counted, method_report
from ...sampling.job import JobOutline, SamplingJob
from ...sampling.method import Evaluation, Method, MethodRun, Nesting, Role, SampleAgain, Sampled
from ...sampling.rehearsal import CannotForecast
from ...sampling.timeline import Timeline
from ..forecasting.policy_run import LATENTS_HELD
from . import profile_files
from .audit import Audit, keeping_the_picture
from .conditions import conditions_of, job_of, picture_of, response_of, run_hash
from .curve import CurvePoint, curve_of
from .recipes import improvement_db

SPEEDUPS, FEW_STEP_SPEEDUPS, FEW_STEPS = (2, 3, 4, 5, 6), (1.3, 1.6, 2, 2.6, 3, 4), 16
# More runs help until the plan gains less than this, and the curve's margin narrows by less.
ENOUGH_PICTURES, WORTHWHILE_DB = 4, 0.3


class LearningReport(MethodReport):
    name: str
    learned: bool
    pictures: int
    plain_evaluations: int
    extra_evaluations: int
    expected: list[dict[str, object]]
    improvement_db: float | None
    more_runs_help: bool


def _budgets(count: int) -> list[int]:
    speedups = FEW_STEP_SPEEDUPS if count < FEW_STEPS else SPEEDUPS
    return sorted({max(2, int(count / speedup)) for speedup in speedups})


@dataclass(frozen=True)
class LearningMethod(Method):
    slot, role, nesting, needs_plain_run = "learning", Role.REPEATS, Nesting.SCHEDULE, True

    name: str
    vae: VAE | None = None

    def check(self, patcher: ModelPatcher) -> None:
        profile_files.read(self.name)

    def memory_plan(self, job: JobOutline) -> MemoryPlan:
        return job.holding(max(_budgets(job.answers)) + LATENTS_HELD)

    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> "LearningRun":
        return LearningRun(self, job)


class LearningRun(MethodRun):
    def __init__(self, method: LearningMethod, job: SamplingJob) -> None:
        self._method, self._job, self._causes = method, job, list[str]()
        self._learned: Learned = profile_files.read(method.name) or Learned()
        self._audit: Audit | None = None
        try:
            if job.core_cache:
                raise DoesNotFit(f"a later node put {job.core_cache} on this model. Bypass it")
            response_of(job)
        except (DoesNotFit, CannotForecast) as cause:
            self._causes.append(str(cause))
            return
        self._conditions = conditions = conditions_of(job)
        self._picture = picture_of(job, job_of(job, conditions), 0)
        self._entry = entry = self._learned.fitting(conditions)
        self._audit, self.samples_again = Audit(job, self._picture.recipe, entry), True
        if entry and run_hash(job) in entry.runs and not entry.conditions.differences(conditions):
            self._causes.append("it has learned from this seed and prompt already. Change the seed")
        self._trials = [] if self._causes else self._next_trials()
        self.evaluations_ahead = sum(each.evaluations - 1 for each in self._trials)

    def _next_trials(self) -> list[Recipe]:
        """Returns the recipes that were tried least, as many as one more run pays for."""
        job, entry = self._picture.job, self._entry
        own = (each for each in self._learned.scores if each.job == job)
        tried: Counter[tuple[str, int]] = Counter((each.kind, each.evaluations) for each in own)
        budgets, least = _budgets(job.evaluations), least_evaluations(self._job.rehearsal.schedule)
        defaults = [
            Recipe(kind="default", evaluations=b) for b in budgets if b >= least or not entry
        ]
        recipes = [
            Recipe(kind="profile", evaluations=b, entry=entry.name) for b in budgets if entry
        ]
        for group in (defaults, recipes):
            group.sort(key=lambda recipe: tried[recipe.kind, recipe.evaluations])
        recipes = [*recipes[:1], *defaults[:1], *recipes[1:]] if entry else defaults
        costs = accumulate(each.evaluations - 1 for each in recipes)
        return [each for each, cost in zip(recipes, costs, strict=True) if cost < job.evaluations]

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        return (self._audit.first if self._audit else MethodRun()).evaluate(evaluation, x, options)

    def after_sampling(self, first: Sampled, sample_again: SampleAgain) -> None:
        if self._audit and not self._causes:
            show_activity(self._job.nodes.get("learning"), "Trying fast runs of this picture…")
            with keeping_the_picture(self._causes):
                self._audit.begin(first)
                for recipe in self._trials:
                    self._audit.attempt(recipe, sample_again, self._picture.job.evaluations)
                self._audit.end(self._conditions)

    def release(self) -> None:
        if self._audit:
            self._audit.release()

    def report(self, timeline: Timeline, latent: torch.Tensor) -> LearningReport:
        audit, name, notes, gain = self._audit, self._method.name, list[Note](), None
        before = self._curve()
        if audit and not self._causes:
            with keeping_the_picture(self._causes):
                notes, gain = self._store(audit)
        entry = self._learned.fitting(self._conditions) if audit else None
        pictures, extra = entry.pictures if entry else 0, audit.extra_evaluations if audit else 0
        curve = self._curve()
        is_settled = bool(before and curve) and _margin(before) - _margin(curve) < WORTHWHILE_DB
        is_settled &= pictures >= ENOUGH_PICTURES and gain is not None and gain < WORTHWHILE_DB
        if self._causes:
            notes = [Note(f"it learned nothing from this run, because {self._causes[0]}.", True)]
        else:
            notes = [
                Note(f"it has learned from {counted(pictures, 'picture')} of this kind."),
                Note(f"Trying fast runs of this one took {counted(extra, 'more evaluation')}."),
                *notes,
            ]
        if curve:
            figures = (f"{e['tenth_percentile']:.0f} dB at {e['speedup']:.1f}x" for e in curve)
            notes.append(Note(f"Nine pictures in ten should keep {', '.join(figures)}."))
            notes.append(Note("That is from pictures that it had not learned from."))
        if not self._causes:
            notes.append(Note(_advice(bool(curve), is_settled)))
        if self._job.turned_off:
            notes.append(Note("The cache on this model is off while it learns."))
        return {
            "name": name,
            "learned": not self._causes,
            "pictures": pictures,
            "plain_evaluations": len(timeline.evaluations),
            "extra_evaluations": extra,
            "expected": [{**point, "pictures": pictures} for point in curve],
            "improvement_db": None if gain is None else round(gain, 2),
            "more_runs_help": not is_settled,
            **method_report(f"Profile {name!r}:", *notes),
        }

    def _store(self, audit: Audit) -> tuple[list[Note], float | None]:
        """Returns what it has to say, and how many dB the plan has gained."""
        job, new, scores = (
            self._picture.job,
            audit.learned,
            audit.scores(self._method.vae, self._picture),
        )
        if new is None:
            raise DoesNotFit("the model's answers hold NaN or infinity")
        self._learned, fault = profile_files.update(
            self._method.name, lambda stored: stored.with_entry(new).with_scores(job, scores)
        )
        notes = [*audit.notes, *[Note(fault, is_warning=True)] * bool(fault)]
        if self._entry is None:
            return notes, None
        budgets, after = _budgets(job.evaluations), self._learned.entry_for(self._conditions)
        return notes, improvement_db(self._job, self._entry, after, budgets[len(budgets) // 2])

    def _curve(self) -> list[CurvePoint]:
        if self._audit is None or (entry := self._learned.fitting(self._conditions)) is None:
            return []
        job = self._picture.job
        chooser = Chooser(self._learned.scores, job, self._picture.prompt, entry.pictures)
        budgets = _budgets(job.evaluations) * chooser.has_scored("profile")
        return curve_of(chooser.estimates([("profile", b) for b in budgets]), job.evaluations)


def _margin(curve: list[CurvePoint]) -> float:
    return curve[-1]["psnr"] - curve[-1]["tenth_percentile"]


def _advice(has_curve: bool, is_settled: bool) -> str:
    if not has_curve:
        return "Queue another seed to see what fidelity to expect."
    if is_settled:
        return "More will add little: bypass this node, and give Apply Auto Cache the name."
    return "More runs still help, most of all with other prompts."
