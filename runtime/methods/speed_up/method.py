"""Speed Up: repeats a picture, follows a pin, or samples as its adviser says and learns from it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from comfy.sd import VAE

from ....cache_backends.auto.placement import required_evaluations
from ....cache_backends.deciding.learned import Learned, Pin, PlanPart, Weights
from ....cache_backends.deciding.records import Picture, Score
from ....cache_backends.deciding.rules import Advice, Adviser
from ....cache_backends.decision import Decision, Reason
from ...blocks.memory import MemoryPlan
from ...options import Options
from ...reporting import journal
from ...reporting.events import show_activity
from ...reporting.graph import Graph
from ...sampling.job import JobOutline, SamplingJob
from ...sampling.method import Evaluation, MethodRun, Nesting, SampleAgain, Sampled
from ...sampling.rehearsal import CannotForecast
from ...sampling.timeline import Timeline
from ..cache import CacheMethod, CacheReport
from ..checks.check import Check, keeping_the_picture
from ..checks.conditions import conditions_of, settings_of
from ..checks.fingerprint import fingerprint_of
from ..checks.recipes import RecipeRun, with_positions
from ..forecasting.policy_run import LATENTS_HELD
from ..stores import plans
from ..stores.formats import StoredLearning
from ..stores.model_files import ModelFile
from ..stores.old_fingerprints import old_fingerprints
from . import publishing
from .given import fitting_pins, pinned_run, repeats
from .report import Outcome, speed_up_report

CANCEL = "Cancel would discard the picture too."
# Links of these types pass only a number, so a sampler's error cannot travel along them.
NUMBERS = ("INT", "FLOAT", "BOOLEAN")


@dataclass(frozen=True)
class SpeedUpConfig:
    name: ClassVar[str] = "Speed Up"

    fidelity: float = 25.0

    def __post_init__(self) -> None:
        if not 0 < self.fidelity <= 100:
            raise ValueError(f"fidelity must be between 0 and 100 dB, not {self.fidelity}.")


@dataclass(frozen=True)
class SpeedUpMethod(CacheMethod[SpeedUpConfig]):
    nesting = Nesting.SCHEDULE

    vae: VAE
    weights: Weights
    parts: tuple[PlanPart, ...] = ()  # They are what the node's plan input holds.
    is_pinned: bool = False

    def memory_plan(self, job: JobOutline) -> MemoryPlan:
        """A migrated pin may follow a profile, which keeps every real answer."""
        recipes = [pin.recipe for part in self.parts for pin in part.pins if pin.recipe.entry]
        return job.holding(LATENTS_HELD + max((each.evaluations for each in recipes), default=0))

    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> MethodRun:
        outcome = Outcome(self.config.fidelity, _samplers_in_chain(job), self.replaced, memory)
        outcome.steps = job.schedule.steps
        outcome.state = "pinned" if self.is_pinned else "settled"
        try:
            if job.core_cache:
                raise CannotForecast(f"a later node put {job.core_cache} on this model. Bypass it")
            if job.why_it_cannot_repeat and not self.is_pinned:
                raise CannotForecast(job.why_it_cannot_repeat)
            return SpeedUpRun(self, job, outcome)
        except CannotForecast as cause:
            if self.is_pinned:
                raise ValueError(f"Speed Up cannot follow its pinned plan: {cause}.") from cause
            outcome.causes.append(str(cause))
            return PlainRun(job, outcome)


class PlainRun(MethodRun):
    def __init__(self, job: SamplingJob, outcome: Outcome) -> None:
        self._job, self._outcome = job, outcome

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        denoised = evaluation.compute(x, options)
        if not self._job.core_cache:
            evaluation.record.decide(Decision(Reason.DISABLED))
        return denoised

    def report(self, timeline: Timeline, latent: torch.Tensor) -> CacheReport:
        report = speed_up_report(self._outcome, None, timeline, latent)
        publishing.publish(report, self._job.nodes.get("cache"), ())
        return report


class SpeedUpRun(MethodRun):
    def __init__(self, method: SpeedUpMethod, job: SamplingJob, outcome: Outcome) -> None:
        self._method, self._job, self._outcome = method, job, outcome
        # The weights say which model it is, whatever its file's name and precision.
        self._conditions = conditions = replace(conditions_of(job), file="", parameters=0)
        self._settings = settings_of(job, conditions)
        self._fingerprint = fingerprint_of(job, outcome.target)
        self._saved = () if method.is_pinned else self._saved_parts()
        self._parts = plans.joined([*method.parts, *self._saved])
        self._part = plans.part_for(self._parts, method.weights) or PlanPart(weights=method.weights)
        if method.parts:
            outcome.plan_fits = bool(fitting_pins(self._part, conditions, outcome.fidelity))
        self._file = None if method.is_pinned else ModelFile(method.weights)
        self._stored: Learned = self._file.stored if self._file else Learned()
        self._adviser, first = self._adviser_on(self._stored), self._given_run()
        advice = Advice(first.recipe) if first else self._adviser.advice()
        first, self._trial, self._most = (
            first or RecipeRun(job, advice.first),
            advice.trial,
            advice.most,
        )
        self._check = Check(job, first, self._settings, self._fingerprint.name)
        self.samples_again, job.shared.asked_db = not method.is_pinned, outcome.fidelity
        self.evaluations_ahead = self._trial.evaluations - 1 if self._trial else 0

    def _saved_parts(self) -> tuple[PlanPart, ...]:
        try:
            return publishing.saved_parts(self._job.nodes.get("cache"))
        except ValueError as error:
            text = f"it passed over the plan that this workflow was saved with ({error.__cause__})."
            self._outcome.faults.append(text)
            return ()

    def _given_run(self) -> RecipeRun | None:
        job, outcome, pinned = self._job, self._outcome, None
        if self._method.is_pinned:
            pinned = pinned_run(job, self._part, self._conditions, outcome.fidelity, outcome.target)
        names = [self._fingerprint, *old_fingerprints(job, self._settings, outcome.target)]
        carried, own = (next(repeats(job, e, names), None) for e in (self._part, self._stored))
        outcome.is_repeat = bool(carried or own)
        if carried and not pinned:
            outcome.state = "carried"
        return carried or pinned or own

    def _adviser_on(self, stored: Learned) -> Adviser:
        return Adviser(
            settings=self._settings,
            fidelity=self._outcome.fidelity,
            target=self._outcome.target,
            scores=stored.scores,
            recent=stored.recent,
            account=stored.account,
            carried=self._part.scores,
            least=len(required_evaluations(self._job.rehearsal.schedule)),
        )

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        return self._check.first.evaluate(evaluation, x, options)

    def preview(self, denoised: torch.Tensor) -> torch.Tensor:
        return self._check.first.preview(denoised)

    def after_sampling(self, first: Sampled, sample_again: SampleAgain) -> Sampled | None:
        check, adviser, node = self._check, self._adviser, self._job.nodes.get("cache")
        run, count = check.first, self._settings.evaluations
        with keeping_the_picture(self._outcome.causes):
            check.begin(first)
            if self._is_doubtful(run) and not self._outcome.is_repeat:
                if run.evaluations + count <= adviser.affordable(run.evaluations):
                    self.evaluations_ahead = count
                    show_activity(node, f"The fast picture was poor. Sampling it again… {CANCEL}")
                    return check.sample_plainly(sample_again)
            elif self._trial:
                show_activity(node, f"Checking a faster way to sample this picture… {CANCEL}")
                check.attempt(self._trial, sample_again, self._most - run.evaluations)
        return None

    def _is_doubtful(self, run: RecipeRun) -> bool:
        likely = self._likely_decibels(self._adviser, run)
        return bool(run.failure) or (likely is not None and likely < self._outcome.target)

    def _likely_decibels(self, adviser: Adviser, run: RecipeRun) -> float | None:
        if run.evaluations >= self._settings.evaluations or self._outcome.causes:
            return None
        return adviser.likely_decibels(self._check.described(run))

    def release(self) -> None:
        self._check.release()

    def report(self, timeline: Timeline, latent: torch.Tensor) -> CacheReport:
        best, is_tile = self._check.best, publishing.has_sampled()
        picture = Picture(fingerprint=self._fingerprint, recipe=best.recipe, is_tile=is_tile)
        scores = self._scores()
        adviser = self._adviser_on(self._save(picture, scores))
        self._outcome.add(self._check, scores, self._likely_decibels(adviser, best))
        report = speed_up_report(self._outcome, adviser, timeline, latent)
        publishing.publish(report, self._job.nodes.get("cache"), self._plan(adviser, picture))
        return report

    def _scores(self) -> list[Score]:
        with keeping_the_picture(self._outcome.causes):
            return self._check.scores(self._method.vae, self._job.shared.plain_latent)
        return []

    def _save(self, picture: Picture, scores: list[Score]) -> Learned:
        if self._file:
            with keeping_the_picture(self._outcome.causes):
                self._stored = self._file.update(partial(self._with_picture, picture, scores))
            self._outcome.faults += self._file.faults
        return self._stored

    def _plan(self, adviser: Adviser, picture: Picture) -> tuple[PlanPart, ...]:
        """The pins in the node's input go on, so that one plan can cover several settings."""
        given = (each.model_copy(update={"pictures": ()}) for each in self._method.parts)
        return *map(plans.knowledge_in, self._saved), *given, self._own_part(adviser, picture)

    def _with_picture(
        self, picture: Picture, scores: list[Score], stored: StoredLearning
    ) -> StoredLearning:
        check, best = self._check, self._check.best
        stored = stored.with_pictures([picture], best.entry)
        if self._outcome.is_repeat:
            return stored.with_runs(scores)
        is_sound = best.evaluations < self._settings.evaluations and not self._outcome.causes
        is_unscored = all(each.evaluations != best.evaluations for each in scores)
        is_telling = (is_sound and is_unscored) or check.first.has_started_over
        stored = stored.with_runs(scores, [check.described(check.first)] if is_telling else [])
        usual = self._adviser.choice.evaluations if self._trial else check.first.evaluations
        decodes = self._adviser.rules.decodes if check.extra_evaluations else 0
        return stored.with_work(self._settings, usual, check.spent + decodes)

    def _own_part(self, adviser: Adviser, picture: Picture) -> PlanPart:
        """Returns what repeats this picture, and what the next one would be sampled by."""
        outcome, followed = self._outcome, self._check.best.entry
        if self._method.is_pinned:
            return self._part.model_copy(update={"pictures": (picture,)})
        pin = Pin(
            conditions=self._conditions,
            fidelity=float(outcome.fidelity),
            target=outcome.target,
            recipe=with_positions(self._job, adviser.choice),
        )
        part = PlanPart(weights=self._method.weights, pins=(pin,)).with_runs(adviser.known)
        return part.with_pictures([picture], followed)


def _samplers_in_chain(job: SamplingJob) -> int:
    """Counts the samplers whose errors end up in one picture. They share what it may lose."""
    is_part = job.schedule.sigmas[-1] > 0 or not job.noise.any()
    least = 2 if is_part else 1
    graph, own = Graph.running(), journal.executing_node()
    if graph is None or own is None:
        return least
    samplers = {
        key
        for key in graph.prompt.all_node_ids()
        if "latent_image" in (inputs := graph.node(key)["inputs"])
        if "steps" in inputs or "sigmas" in inputs
    }
    chains = ({key, *graph.upstream(key, NUMBERS)} for key in samplers)
    experts = graph.count_links(own, "MODEL")
    return max(least, experts, *(len(chain & samplers) for chain in chains if own in chain))
