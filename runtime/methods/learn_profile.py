"""Learn Auto Cache Profile: checks every picture against the plain run, and adds to a file."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE

from ...cache_backends.auto.placement import least_evaluations
from ...cache_backends.deciding.choosing import comparable, estimates
from ...cache_backends.deciding.learned import Learned
from ...cache_backends.deciding.records import FastKind, FastRun, Recipe
from ...cache_backends.deciding.rules import Rules
from ...cache_backends.profiles.profile import DoesNotFit, Entry
from ..blocks.memory import MemoryPlan
from ..options import Options
from ..reporting.events import show_activity
from ..reporting.records import MethodReport, Note, counted, method_report
from ..sampling.job import JobOutline, SamplingJob
from ..sampling.method import Evaluation, Method, MethodRun, Nesting, Role, SampleAgain, Sampled
from ..sampling.rehearsal import CannotForecast
from ..sampling.timeline import Timeline
from .checks.check import Check, keeping_the_picture
from .checks.conditions import MOST_EVALUATIONS, conditions_of, response_of, settings_of
from .checks.curve import CurvePoint, curve_of
from .checks.fingerprint import fingerprint_of
from .checks.recipes import RecipeRun, improvement_db
from .forecasting.policy_run import LATENTS_HELD
from .stores import profile_files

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
        return job.holding(max(_budgets(min(job.answers, 2 * MOST_EVALUATIONS))) + LATENTS_HELD)

    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> "LearningRun":
        return LearningRun(self, job)


class LearningRun(MethodRun):
    def __init__(self, method: LearningMethod, job: SamplingJob) -> None:
        self._method, self._job, self._causes = method, job, list[str]()
        self._learned: Learned = profile_files.read(method.name) or Learned()
        self._check: Check | None = None
        self._new: Entry | None = None  # It is what this picture adds.
        try:
            if job.core_cache:
                raise DoesNotFit(f"a later node put {job.core_cache} on this model. Bypass it")
            if job.why_it_cannot_repeat:
                raise DoesNotFit(job.why_it_cannot_repeat)
            response_of(job)
        except (DoesNotFit, CannotForecast) as cause:
            self._causes.append(str(cause))
            return
        self._conditions = conditions = conditions_of(job)
        self._settings, self._name = settings_of(job, conditions), fingerprint_of(job).name
        self._entry = entry = self._learned.fitting(conditions)
        plain = RecipeRun(job, Recipe(kind="plain", evaluations=self._settings.evaluations))
        self._check, self.samples_again = Check(job, plain, self._settings, self._name), True
        if entry and self._name in entry.runs and not entry.conditions.differences(conditions):
            self._causes.append("it has learned from this seed and prompt already. Change the seed")
        self._trials = [] if self._causes else self._next_trials()
        self.evaluations_ahead = sum(each.evaluations - 1 for each in self._trials)

    def _next_trials(self) -> list[Recipe]:
        """Returns the recipes that were tried least, as many as one more run pays for."""
        settings, least = self._settings, least_evaluations(self._job.rehearsal.schedule)
        kind: FastKind = "profile" if self._entry else "default"
        own = (s for s in self._learned.scores if (s.settings, s.kind) == (settings, kind))
        tried = Counter(each.evaluations for each in own)
        budgets = sorted(_budgets(settings.evaluations), key=lambda budget: tried[budget])
        recipes = [Recipe(kind=kind, evaluations=each) for each in budgets]
        twin = next((i for i, budget in enumerate(budgets) if budget >= least), None)
        if self._entry and twin is not None:  # A pair shows whether the profile beats the default.
            recipes.insert(twin + 1, Recipe(kind="default", evaluations=budgets[twin]))
        costs = accumulate(each.evaluations - 1 for each in recipes)
        pairs = zip(recipes, costs, strict=True)
        return [each for each, cost in pairs if cost < settings.evaluations]

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        return (self._check.first if self._check else MethodRun()).evaluate(evaluation, x, options)

    def after_sampling(self, first: Sampled, sample_again: SampleAgain) -> None:
        if (check := self._check) is None or self._causes:
            return
        show_activity(self._job.nodes.get("learning"), "Trying fast runs of this picture…")
        entry = self._entry
        roughness = np.array(entry.roughness) if entry and entry.roughness else None
        with keeping_the_picture(self._causes):
            check.begin(first)
            for recipe in self._trials:
                room = self._settings.evaluations - check.extra_evaluations
                nudges = roughness is None and recipe is self._trials[0]
                own = entry if recipe.kind == "profile" else None
                check.attempt(recipe, sample_again, room, own, nudges)
            self._new = learned_by(check, self._job, self._name, roughness)

    def release(self) -> None:
        if self._check:
            self._check.release()

    def report(self, timeline: Timeline, latent: torch.Tensor) -> LearningReport:
        check, name, notes, gain = self._check, self._method.name, list[Note](), None
        before = self._curve()
        if check and not self._causes:
            with keeping_the_picture(self._causes):
                notes, gain = self._store(check)
        entry = self._learned.fitting(self._conditions) if check else None
        pictures, extra = entry.pictures if entry else 0, check.extra_evaluations if check else 0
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
            figures = (f"{int(e['tenth_percentile'])} dB at {e['speedup']:g}x" for e in curve)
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

    def _store(self, check: Check) -> tuple[list[Note], float | None]:
        """Returns what it has to say, and how many dB the plan has gained."""
        if (new := self._new) is None:
            raise DoesNotFit("the model's answers hold NaN or infinity")
        scores = check.scores(self._method.vae)
        self._learned, fault = profile_files.update(
            self._method.name, lambda stored: stored.with_entry(new).with_runs(scores)
        )
        notes = [*check.notes, Note(fault, is_warning=True)] if fault else check.notes
        if self._entry is None:
            return notes, None
        budgets = _budgets(self._settings.evaluations)
        after = self._learned.entry_for(self._conditions)
        return notes, improvement_db(self._job, self._entry, after, budgets[len(budgets) // 2])

    def _curve(self) -> list[CurvePoint]:
        if self._check is None or self._learned.fitting(self._conditions) is None:
            return []
        settings, count = self._settings, self._settings.evaluations
        scores = comparable(self._learned.scores, settings)
        if not any(each.kind == "profile" for each in scores):
            return []
        runs = [FastRun(settings=settings, kind="profile", evaluations=n) for n in _budgets(count)]
        return curve_of(estimates(scores, runs, Rules.share_under), count)


def learned_by(
    check: Check, job: SamplingJob, name: str, roughness: np.ndarray | None
) -> Entry | None:
    """Adds up what a check's runs have shown of the model's path, while their samples are there."""
    plain = check.first.recorder
    trials = [run.recorder for run in check.results if run is not check.first]
    found = plain.statistics(trials, len(job.noise), roughness)
    if not (np.isfinite(found.products).all() and np.isfinite(found.deviations).all()):
        return None
    return Entry(conditions_of(job), found, tuple(plain.changes), (name,))


def _margin(curve: list[CurvePoint]) -> float:
    return curve[-1]["psnr"] - curve[-1]["tenth_percentile"]


def _advice(has_curve: bool, is_settled: bool) -> str:
    if not has_curve:
        return "Queue another seed to see what fidelity to expect."
    if is_settled:
        return "More will add little: bypass this node, and give Apply Auto Cache the name."
    return "More runs still help, most of all with other prompts."
