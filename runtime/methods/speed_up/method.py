"""Speed Up: finds what is known of a job, and then learns it or samples it by the cheapest plan."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from comfy.sd import VAE

from ....cache_backends.auto.placement import least_evaluations
from ....cache_backends.decision import Decision, Reason
from ....cache_backends.profiles.planning import EvaluationPlan
from ....cache_backends.profiles.policy import PlanFollower, ProfilePolicy, Reserve
from ....cache_backends.speed_up import choosing
from ....cache_backends.speed_up.choosing import Choice, Chooser
from ....cache_backends.speed_up.lesson import Lesson
from ...blocks.memory import MemoryPlan
from ...options import Options
from ...reporting import journal
from ...reporting.events import show_activity
from ...reporting.formats import PlanStage
from ...reporting.graph import Graph
from ...sampling.job import JobOutline, SamplingJob
from ...sampling.method import Evaluation, MethodRun, Nesting, SampleAgain, Sampled
from ...sampling.rehearsal import CannotForecast
from ...sampling.timeline import Timeline
from ..auto_cache.conditions import conditions_of, run_hash
from ..auto_cache.policy_run import LATENTS_HELD, PolicyRun
from ..auto_cache.watching import keeping_the_picture
from ..cache import CacheMethod, CacheReport
from . import plans, store
from .identity import Weights, are_alike
from .learning import LearningQueue, first_lesson
from .policies import planner_for, policy_for
from .report import Outcome, speed_up_report

PLANS_KEPT = 16
NUMBERS = (
    "INT",
    "FLOAT",
    "BOOLEAN",
)  # A loop's index follows the pass before, but carries no error.


@dataclass(frozen=True)
class SpeedUpConfig:
    name: ClassVar[str] = "Speed Up"

    fidelity: float = 30.0

    def __post_init__(self) -> None:
        if not 0 < self.fidelity <= 100:
            raise ValueError(f"fidelity must be between 0 and 100 dB, not {self.fidelity}.")


@dataclass(frozen=True)
class SpeedUpMethod(CacheMethod[SpeedUpConfig]):
    nesting = Nesting.SCHEDULE

    vae: VAE
    weights: Weights
    stages: tuple[PlanStage, ...] = ()  # They are what the node's plan input holds.
    is_pinned: bool = False
    # Planning takes up to a second, and ComfyUI keeps this method from queue to queue.
    kept: dict[Hashable, tuple[EvaluationPlan, EvaluationPlan | None]] = field(default_factory=dict)

    def memory_plan(self, job: JobOutline) -> MemoryPlan:
        """A profile keeps every real answer, and no plan has many over half of them."""
        return job.holding(min(job.answers, max(12, 0.7 * job.answers)) + LATENTS_HELD)

    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> "SpeedUpRun":
        return SpeedUpRun(self, job, memory)


class SpeedUpRun(MethodRun):
    def __init__(self, method: SpeedUpMethod, job: SamplingJob, memory: MemoryPlan | None) -> None:
        self._method, self._job, self._run = method, job, MethodRun()
        self._outcome = Outcome(
            method.config.fidelity, _samplers_in_chain(job), method.replaced, memory
        )
        self._follower: PlanFollower | None = None
        self._stage: PlanStage | None = None
        try:
            if job.core_cache:
                raise CannotForecast(f"a later node put {job.core_cache} on this model. Bypass it")
            # The weights say which model it is, whatever its file's name and precision.
            self._conditions = replace(conditions_of(job), file="", parameters=0)
            if job.rehearsal.response is None:  # One name may be with noise or without, by its eta.
                self._conditions = replace(
                    self._conditions, sampler=f"{job.schedule.sampler} with noise"
                )
        except CannotForecast as cause:
            if method.is_pinned:
                raise ValueError(f"Speed Up cannot follow its pinned plan: {cause}.") from cause
            self._outcome.cannot = str(cause)
            return
        stored = store.lessons_of(method.weights, self._outcome.faults)
        self._stage = stage = self._carried() or self._chosen(stored)
        if self._outcome.source == "learning":
            self._run = LearningQueue(job, self._conditions, stage.lesson, stored)
            self.samples_again = True
        elif stage.kind != "plain":
            self._run = self._following(stage)

    def _fitting_stages(self) -> list[PlanStage]:
        own = (
            each for each in self._method.stages if are_alike(each.weights, self._method.weights)
        )
        return [stage for stage in own if stage.lesson.fits(self._conditions)]

    def _carried(self) -> PlanStage | None:
        """Returns the stage of the plan input that was made for this job and fidelity."""
        method, run, target = self._method, run_hash(self._job), self._outcome.target
        stages = [s for s in self._fitting_stages() if s.fidelity == method.config.fidelity]
        # Two samplers may fit one lesson, so the stage for this very picture comes first.
        stages.sort(key=lambda stage: (stage.target != target, stage.run != run))
        carried = (stage for stage in stages if stage.target == target and stage.run in (None, run))
        usable = iter(stages) if method.is_pinned else carried
        if stage := next(usable, None):
            self._outcome.source = "pinned" if method.is_pinned else "carried"
        elif method.is_pinned:
            raise ValueError(f"Speed Up's pinned plan does not fit, because {self._misfit()}.")
        return stage

    def _misfit(self) -> str:
        method, remedy = self._method, "Empty the plan input, or undo that change"
        if stages := self._fitting_stages():
            return f"it is for a fidelity of {stages[0].fidelity:g}. {remedy}"
        own = [each.lesson for each in method.stages if are_alike(each.weights, method.weights)]
        if not own:
            return f"it is for another model. {remedy}"
        _, cause = own[0].conditions.misfit(self._conditions) or (0, "with other steps or cfg")
        return f"it was learned {cause}. {remedy}"

    def _chosen(self, stored: tuple[Lesson, ...]) -> PlanStage:
        own = [lesson for lesson in stored if lesson.fits(self._conditions)][:1]
        known = (*own, *(stage.lesson for stage in self._fitting_stages()))
        settled = (lesson for lesson in known if not lesson.queues_left)
        lesson = next(settled, None) or (*own, first_lesson(self._conditions, stored))[0]
        choice = self._chooser(lesson).cheapest(self._outcome.target)
        if lesson.queues_left:
            choice, self._outcome.source = Choice("plain", lesson.evaluations), "learning"
        return PlanStage(
            weights=self._method.weights,
            fidelity=float(self._method.config.fidelity),
            target=self._outcome.target,
            kind=choice.kind,
            evaluations=choice.evaluations,
            run=run_hash(self._job) if lesson.queues_left else None,
            lesson=lesson,
        )

    def _chooser(self, lesson: Lesson) -> Chooser:
        return Chooser(lesson, least_evaluations(self._job.rehearsal.schedule))

    def _following(self, stage: PlanStage) -> PolicyRun:
        job, chooser, kept = self._job, self._chooser(stage.lesson), self._method.kept
        entry = stage.lesson.entry_for(self._conditions) if stage.kind == "profile" else None
        if entry is None or (choice := chooser.expected("profile", stage.evaluations)) is None:
            return PolicyRun(policy_for(job, stage.kind, stage.evaluations, None), job)
        key = (stage.model_dump_json(), self._conditions, job.rehearsal.response_bytes())
        if key not in kept:
            if len(kept) >= PLANS_KEPT:
                kept.clear()
            planner = planner_for(job, entry)
            plan = planner.plan(stage.evaluations)
            kept[key] = plan, planner.with_more(plan)
        plan, richer = kept[key]
        # Beyond this difficulty, a picture has over one chance in ten of missing the target.
        slack = (choice.mean - choosing.UNEXPLAINED - stage.target) / choosing.DIFFICULTY_SLOPE
        reserve = Reserve(richer, slack - chooser.excess(0)) if richer else None
        policy = policy_for(job, "profile", stage.evaluations, plan, entry.changes, reserve)
        self._follower = policy.follower if isinstance(policy, ProfilePolicy) else None
        return PolicyRun(policy, job)

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        denoised = self._run.evaluate(evaluation, x, options)
        if evaluation.record.decision is None and not self._job.core_cache:
            is_lost = isinstance(self._run, PolicyRun)
            evaluation.record.decide(Decision(Reason.FALLBACK if is_lost else Reason.DISABLED))
        return denoised

    def preview(self, denoised: torch.Tensor) -> torch.Tensor:
        return self._run.preview(denoised)

    def after_sampling(self, first: Sampled, sample_again: SampleAgain) -> None:
        assert isinstance(self._run, LearningQueue)
        show_activity(self._job.nodes.get("cache"), "Learning: trying fast runs of this picture…")
        with keeping_the_picture(self._outcome.not_learned):
            self._run.try_fast_runs(first.latent, self._outcome.target, sample_again)
        self._outcome.extra_evaluations = self._run.extra_evaluations

    def release(self) -> None:
        self._run.release()
        if follower := self._follower:
            self._outcome.difficulty = follower.difficulty()
            self._outcome.fallback_cause, self._follower = follower.fallback_cause, None

    def report(self, timeline: Timeline, latent: torch.Tensor) -> CacheReport:
        method, outcome, stage = self._method, self._outcome, self._stage
        if stage and isinstance(self._run, LearningQueue) and not outcome.not_learned:
            with keeping_the_picture(outcome.not_learned):
                lesson = self._run.store(method.weights, method.vae, latent)
                stage = stage.model_copy(update={"lesson": lesson})
        node = self._job.nodes.get("cache")
        if stage:
            lesson = stage.lesson.model_copy(update={"runs": ()})
            carried = stage.model_copy(update={"lesson": lesson})
            # ComfyUI may have reused the result of another sampler that this node feeds.
            others = method.stages if outcome.samplers > 1 else ()
            outcome.plan = plans.publish(node, carried, others, method.is_pinned)
        chooser = self._chooser(stage.lesson) if stage else None
        report = speed_up_report(outcome, stage, chooser, timeline, latent)
        plans.add_to_history({"node": node, "sampler_node": journal.executing_node(), **report})
        return report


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
