"""Learn Auto Cache Profile: watches the plain run, tries fast runs of it, and adds to the file."""

from dataclasses import dataclass, replace

import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE

from ....cache_backends.auto.default import default_policy
from ....cache_backends.auto.placement import least_evaluations
from ....cache_backends.profiles.planning import Planner
from ....cache_backends.profiles.policy import ProfilePolicy
from ....cache_backends.profiles.profile import DoesNotFit, Entry, Profile, Trial
from ....cache_backends.profiles.trials import (
    improvement_db,
    latent_psnr,
    lowest_speedup,
    next_budgets,
)
from ...blocks.memory import MemoryPlan
from ...options import Options
from ...reporting.events import show_activity
from ...sampling.job import JobOutline, SamplingJob
from ...sampling.method import Evaluation, Method, MethodRun, Nesting, Role, SampleAgain, Sampled
from ...sampling.rehearsal import CannotForecast
from ...sampling.timeline import Timeline
from . import profile_files
from .conditions import conditions_of, response_of, run_hash
from .learning_report import LearningReport, Progress, learning_report
from .policy_run import LATENTS_HELD
from .watching import WatchedRun, keeping_the_picture


@dataclass(frozen=True)
class LearningMethod(Method):
    slot, role, nesting, needs_plain_run = "learning", Role.REPEATS, Nesting.SCHEDULE, True

    name: str
    vae: VAE | None = None

    def check(self, patcher: ModelPatcher) -> None:
        profile_files.read(self.name)

    def memory_plan(self, job: JobOutline) -> MemoryPlan:
        return job.holding(job.answers / lowest_speedup(job.answers) + LATENTS_HELD)

    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> "LearningRun":
        return LearningRun(self, job)


class LearningRun(MethodRun):
    def __init__(self, method: LearningMethod, job: SamplingJob) -> None:
        self._method, self._job, self._progress = method, job, Progress()
        self._profile = profile_files.read(method.name) or Profile()
        self._watched: WatchedRun | None = None
        self._new: Entry | None = None
        self._latents: list[torch.Tensor] = []  # Each of the new entry's trials has one.
        try:
            if job.core_cache:
                raise DoesNotFit(f"a later node put {job.core_cache} on this model. Bypass it")
            response_of(job)
            self._watched, self.samples_again = WatchedRun(job), True
            self._conditions = conditions_of(job)
        except (DoesNotFit, CannotForecast) as cause:
            self._progress.causes.append(str(cause))

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        return (self._watched or MethodRun()).evaluate(evaluation, x, options)

    def after_sampling(self, first: Sampled, sample_again: SampleAgain) -> None:
        assert self._watched is not None
        show_activity(self._job.nodes.get("learning"), "Trying fast runs of this picture…")
        with keeping_the_picture(self._progress.causes):
            self._new = self._with_trials(self._watched, first.latent, sample_again)
        self._progress.extra_evaluations = self._watched.extra_evaluations

    def release(self) -> None:
        if self._watched is not None:
            self._watched.release()

    def report(self, timeline: Timeline, latent: torch.Tensor) -> LearningReport:
        if self._watched and self._new:
            with keeping_the_picture(self._progress.causes):
                self._store(self._watched, self._new, latent)
        return learning_report(self._method.name, self._progress, bool(self._job.turned_off))

    def _with_trials(self, watched: WatchedRun, plain: torch.Tensor, again: SampleAgain) -> Entry:
        job, path, response = self._job, watched.path, response_of(self._job)
        try:
            before = self._profile.for_run(self._conditions, tuple(path.changes))
        except DoesNotFit:
            before = None
        self._progress.entry, run = before, run_hash(job)
        new = watched.entry(self._conditions, plain, run).with_roughness_of(before)
        if before and run in before.runs:
            raise DoesNotFit("it has learned from this seed and prompt already. Change the seed")
        least, plain = least_evaluations(path.schedule), plain.cpu()
        tried = before.trials if before else ()
        for budget, is_compared in next_budgets(len(path.schedule), tried, least).items():
            # A plan from earlier pictures alone makes the trial's figure honest.
            plan = self._planner(before or new).plan(budget)
            policy = ProfilePolicy(plan, path.schedule, response, path.bands, job.mask, None)
            fast, new = watched.tried(policy, new, again)
            psnr = latent_psnr(path.bands, plain, fast) if before else None
            trial = Trial(budget, len(plain), psnr)
            if is_compared:
                default = default_policy(path.schedule, response, budget, job.mask)
                rival, _ = watched.tried(default, new, again)
                trial = replace(trial, default_psnr=latent_psnr(path.bands, plain, rival))
            new = replace(new, trials=(*new.trials, trial))
            self._latents.append(fast)
        return new

    def _store(self, watched: WatchedRun, new: Entry, plain: torch.Tensor) -> None:
        before, progress = self._progress.entry, self._progress
        if before:
            scorer, pairs = (
                watched.scorer(self._method.vae, plain),
                zip(new.trials, self._latents, strict=True),
            )
            trials = (replace(trial, decibels=scorer.decibels(fast)) for trial, fast in pairs)
            new = replace(new, trials=tuple(trials))
        after = profile_files.add(self._method.name, new).for_run(self._conditions, new.changes)
        progress.entry = after
        if before:
            progress.improvement_db = improvement_db(self._planner(before), self._planner(after))

    def _planner(self, entry: Entry) -> Planner:
        schedule = self._job.rehearsal.schedule
        return Planner(entry.statistics, schedule, response_of(self._job), entry.changes)
