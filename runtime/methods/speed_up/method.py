"""Speed Up: repeats a picture, follows a pin, or samples as its adviser says and learns from it."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from comfy.sd import VAE

from ....cache_backends.decision import Decision, Reason
from ....cache_backends.learning.advice import Advice, Adviser
from ....cache_backends.learning.choosing import SURPRISE, surprise
from ....cache_backends.learning.learned import Learned, Pin, PlanPart, Weights
from ....cache_backends.learning.records import Picture, Recipe, Score
from ....cache_backends.profiles.profile import DoesNotFit
from ...blocks.memory import MemoryPlan
from ...options import Options
from ...reporting import journal
from ...reporting.events import show_activity
from ...reporting.formats import StoredLearning
from ...reporting.graph import Graph
from ...sampling.job import JobOutline, SamplingJob
from ...sampling.method import Evaluation, MethodRun, Nesting, SampleAgain, Sampled
from ...sampling.rehearsal import CannotForecast
from ...sampling.timeline import Timeline
from ..cache import CacheMethod, CacheReport
from ..forecasting.policy_run import LATENTS_HELD
from ..learning.audit import Audit, keeping_the_picture
from ..learning.conditions import conditions_of, job_of, picture_of, run_hash
from . import plans, publishing
from .given import given_recipe, pins_for
from .model_files import ModelFile
from .report import Outcome, speed_up_report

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
        """A profile keeps every real answer, and no plan has over three quarters of them."""
        return job.holding(min(job.answers, max(12, 0.75 * job.answers)) + LATENTS_HELD)

    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> MethodRun:
        outcome = Outcome(self.config.fidelity, _samplers_in_chain(job), self.replaced, memory)
        outcome.state = "pinned" if self.is_pinned else "settled"
        try:
            if job.core_cache:
                raise CannotForecast(f"a later node put {job.core_cache} on this model. Bypass it")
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
        decoder = type(method.vae).__name__, getattr(method.vae, "vae_dtype", None)
        described = job_of(job, conditions, method.weights, decoder)
        self._picture = picture_of(job, described, outcome.target)
        part = plans.part_for(method.parts, method.weights) or PlanPart(weights=method.weights)
        self._part, self._pins = part, pins_for(part, conditions, outcome)
        outcome.plan_fits = bool(self._pins) if method.parts else None
        self._file = None if method.is_pinned else ModelFile(method.weights)
        known = self._known(self._file.stored) if self._file else part
        self._adviser = self._adviser_on(known)
        recipe = given_recipe(part, self._pins, known, self._picture, run_hash(job), outcome)
        self._advice = Advice(recipe) if recipe else self._adviser.advice()
        name = self._advice.first.entry
        try:
            entry = part.named(name) or known.named(name) or known.fitting(conditions)
            self._audit = Audit(job, self._advice.first, entry)
        except DoesNotFit as cause:
            if part.named(name) or self._file is None:
                raise ValueError(f"Speed Up cannot follow its plan: {cause}. Empty it.") from cause
            raise CannotForecast(self._file.set_aside(cause)) from cause
        self.samples_again, job.shared.asked_db = not method.is_pinned, outcome.fidelity
        self.evaluations_ahead = sum(each.evaluations - 1 for each in self._advice.trials)

    def _known(self, stored: StoredLearning) -> StoredLearning:
        return stored.after(plans.knowledge_in(self._part))

    def _adviser_on(self, known: Learned) -> Adviser:
        entry, schedule = known.fitting(self._conditions), self._job.rehearsal.schedule
        outcome = self._outcome
        return Adviser(known, self._picture, entry, schedule, outcome.fidelity, outcome.target)

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        return self._audit.first.evaluate(evaluation, x, options)

    def preview(self, denoised: torch.Tensor) -> torch.Tensor:
        return self._audit.first.preview(denoised)

    def after_sampling(self, first: Sampled, sample_again: SampleAgain) -> Sampled | None:
        audit, advice, outcome, better = self._audit, self._advice, self._outcome, None
        room = advice.most - audit.first.evaluations
        outcome.forecasts = "failed" if audit.first.has_started_over else "usual"
        with keeping_the_picture(outcome.causes):
            audit.begin(first)
            if reference := self._reference_in_hand(room):
                self.evaluations_ahead = reference.evaluations
                self._show("This picture is unlike the others, so it is sampled more closely…")
                better = audit.improve(reference, sample_again, room)
            elif advice.trials and not audit.first.failure:
                self._show("The picture is done. Trying a faster run of it…")
                for recipe in advice.trials:
                    outcome.tried.append(recipe.kind)
                    audit.attempt(recipe, sample_again, min(room, advice.room))
            if audit.extra_evaluations:
                audit.end(self._conditions)
        return better

    def _reference_in_hand(self, room: float) -> Recipe | None:
        """Returns a better run to make, if the first one's forecasts were not as expected."""
        run, adviser, outcome = self._audit.first, self._adviser, self._outcome
        if run.failure:
            outcome.forecasts = "failed"
        elif (
            self._advice.most
            and not self._advice.trials
            and adviser.is_unusual(run.recipe, run.difficulty)
        ):
            outcome.forecasts = "unusual"
        if outcome.forecasts == "usual" or (run.failure and adviser.has_audited_a_failure()):
            return None
        reference = adviser.reference()
        if run.failure or reference.evaluations <= run.evaluations:
            reference = adviser.plain
        if reference.evaluations > room:
            return None
        outcome.tried.append(run.recipe.kind)
        return reference

    def _show(self, text: str) -> None:
        show_activity(self._job.nodes.get("cache"), text)

    def release(self) -> None:
        self._audit.release()

    def report(self, timeline: Timeline, latent: torch.Tensor) -> CacheReport:
        audit, outcome, known, scores = self._audit, self._outcome, self._part, []
        outcome.recipe, outcome.failure = audit.best.recipe, audit.best.failure
        outcome.extra_evaluations = audit.spent - audit.best.evaluations
        with keeping_the_picture(outcome.causes):
            scores = self._scores()
        picture = self._picture.model_copy(
            update={
                "recipe": audit.best.recipe,
                "spent": audit.spent * (not outcome.is_repeat),
                "tried": tuple(outcome.tried),
                "forecasts": outcome.forecasts,
            }
        )

        def change(stored: StoredLearning) -> StoredLearning:
            stored = self._known(stored).with_picture(picture, audit.best.entry, self._conditions)
            stored = stored.with_entry(audit.learned) if audit.learned else stored
            return stored.with_scores(picture.job, scores)

        now: Learned = known
        if self._file:
            with keeping_the_picture(outcome.causes):
                now = self._file.update(change)
            outcome.faults = self._file.faults
        outcome.scores, outcome.notes, adviser = scores, audit.notes, self._adviser_on(now)
        outcome.state = "learning" if outcome.tried else outcome.state
        report = speed_up_report(outcome, adviser, timeline, latent)
        parts = (
            *map(plans.knowledge_in, self._method.parts),
            self._own_part(now, adviser, picture),
        )
        publishing.publish(report, self._job.nodes.get("cache"), parts)
        return report

    def _scores(self) -> list[Score]:
        scores = self._audit.scores(self._method.vae, self._picture, self._job.shared.plain_latent)
        known = self._adviser.chooser.scores
        was_expected = not known or abs(surprise("decibels", known, scores)) < SURPRISE
        return [each.model_copy(update={"was_expected": was_expected}) for each in scores]

    def _own_part(self, known: Learned, adviser: Adviser, picture: Picture) -> PlanPart:
        """Returns what repeats this picture, and what the next one would be sampled by."""
        outcome, followed = self._outcome, self._audit.best.entry
        if self._method.is_pinned:
            return self._part.model_copy(update={"pins": tuple(self._pins), "pictures": (picture,)})
        entries = {each.name: each for each in (followed, known.fitting(self._conditions)) if each}
        pin = Pin(
            conditions=self._conditions,
            fidelity=float(outcome.fidelity),
            target=outcome.target,
            recipe=adviser.recipe(),
        )
        return PlanPart(
            weights=self._method.weights,
            entries=tuple(entries.values()),
            scores=known.scores,
            pictures=(picture,),
            pins=(pin,),
        )


def _samplers_in_chain(job: SamplingJob) -> int:
    """Counts the samplers whose errors end up in one picture. They share what it may lose."""
    is_part = job.schedule.sigmas[-1] > 0 or not job.noise.any()
    graph, own = Graph.running(), journal.executing_node()
    if graph is None or own is None:
        return 1 + is_part
    samplers = {
        key
        for key in graph.prompt.all_node_ids()
        if "latent_image" in (inputs := graph.node(key)["inputs"])
        if "steps" in inputs or "sigmas" in inputs
    }
    chains = ({key, *graph.upstream(key, NUMBERS)} for key in samplers)
    return max(1 + is_part, *(len(chain & samplers) for chain in chains if own in chain), 1)
