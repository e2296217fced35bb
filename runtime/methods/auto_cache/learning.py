"""Learn Auto Cache Profile: watches the plain run, tries fast runs of it, and adds to the file."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from comfy.model_management import InterruptProcessingException
from comfy.model_patcher import ModelPatcher

from ....cache_backends.profiles.planning import Planner
from ....cache_backends.profiles.policy import ProfilePolicy
from ....cache_backends.profiles.profile import DoesNotFit, Entry, Profile, Trial
from ....cache_backends.profiles.recording import DeviationRecorder, PathRecorder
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
from ...sampling.method import Evaluation, Method, MethodRun, Nesting, Role, SampleAgain
from ...sampling.rehearsal import CannotForecast
from ...sampling.timeline import Timeline
from . import profile_files
from .conditions import bands_of, conditions_of, response_of, run_hash
from .learning_report import LearningReport, Progress, learning_report
from .policy_run import LATENTS_HELD, PolicyRun


@dataclass(frozen=True)
class LearningMethod(Method):
    slot, role, nesting, needs_plain_run = "learning", Role.REPEATS, Nesting.SCHEDULE, True

    name: str

    def check(self, patcher: ModelPatcher) -> None:
        profile_files.read(self.name)

    def memory_plan(self, job: JobOutline) -> MemoryPlan:
        return job.holding(job.answers / lowest_speedup(job.answers) + LATENTS_HELD)

    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> "LearningRun":
        return LearningRun(self.name, job)


class LearningRun(MethodRun):
    def __init__(self, name: str, job: SamplingJob) -> None:
        self._name, self._job, self._progress = name, job, Progress()
        self._profile = profile_files.read(name) or Profile()
        self._watching: PolicyRun | None = None
        try:
            if job.core_cache:
                raise DoesNotFit(f"a later node put {job.core_cache} on this model. Bypass it")
            self._conditions = conditions_of(job)
        except (DoesNotFit, CannotForecast) as cause:
            self._progress.not_learned = str(cause)
            return
        self._path = PathRecorder(job.rehearsal.schedule, bands_of(job))
        self._watching, self.samples_again = PolicyRun(self._path, job.rehearsal), True

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        return (self._watching or MethodRun()).evaluate(evaluation, x, options)

    def after_sampling(self, latent: torch.Tensor, sample_again: SampleAgain) -> None:
        show_activity(self._job.nodes.get("learning"), "Trying fast runs of this picture…")
        try:
            self._learn(latent, sample_again)
        except DoesNotFit as cause:
            self._progress.not_learned = str(cause)
        except InterruptProcessingException:  # an Exception in older ComfyUI
            raise
        except Exception as error:  # the picture is finished, and must not be lost
            logging.getLogger("slipstream").debug("Learning failed", exc_info=True)
            self._progress.not_learned = f"of an error ({type(error).__name__}: {error})"

    def release(self) -> None:
        if self._watching is not None:
            self._watching.release()
            self._path.first_answer = torch.empty(0)
            self._path.samples.clear()

    def report(self, timeline: Timeline, latent: torch.Tensor) -> LearningReport:
        return learning_report(self._name, self._progress, bool(self._job.turned_off))

    def _learn(self, latent: torch.Tensor, sample_again: SampleAgain) -> None:
        path, progress = self._path, self._progress
        if len(path.samples) != len(path.schedule):
            raise DoesNotFit("another node changed the steps while they ran. Remove it")
        changes, statistics = tuple(path.changes), path.statistics(len(latent))
        run = run_hash(self._job, path.samples[0].latent[0])
        try:
            progress.entry = before = self._profile.for_run(self._conditions, changes)
        except DoesNotFit:
            before = None
        if not (latent.isfinite().all() and np.isfinite(statistics.products).all()):
            raise DoesNotFit("the latent holds NaN or infinity")
        if before and run in before.runs:
            raise DoesNotFit("it has learned from this seed and prompt already. Change the seed")
        new = Entry(self._conditions, statistics, changes, (run,), ())
        for budget in next_budgets(len(path.schedule), before.trials if before else ()):
            new = self._with_trial(new, before, budget, latent, sample_again)
            progress.extra_evaluations += budget - 1
        after = profile_files.add(self._name, new).for_run(self._conditions, changes)
        progress.entry = after
        if before:
            progress.improvement_db = improvement_db(self._planner(before), self._planner(after))

    def _planner(self, entry: Entry) -> Planner:
        return Planner(entry.statistics, self._path.schedule, response_of(self._job))

    def _with_trial(
        self,
        new: Entry,
        before: Entry | None,
        budget: int,
        plain: torch.Tensor,
        sample_again: SampleAgain,
    ) -> Entry:
        """Adds a fast run that is planned from earlier pictures, so that its figure is honest."""
        job, path = self._job, self._path
        plan = self._planner(before or new).plan(budget)
        policy = ProfilePolicy(plan, path.schedule, response_of(job), path.bands, job.mask, None)
        recorder = DeviationRecorder(policy, path)
        fast = sample_again([PolicyRun(recorder, job.rehearsal)]).latent
        if not (fast.isfinite().all() and np.isfinite(recorder.deviations).all()):
            raise DoesNotFit("a fast run of this picture gave NaN or infinity")
        psnr = latent_psnr(path.bands, plain, fast) if before else None
        deviations = new.statistics.deviations + len(plain) * recorder.deviations
        statistics = replace(new.statistics, deviations=deviations)
        trials = (*new.trials, Trial(budget, len(plain), psnr))
        return replace(new, statistics=statistics, trials=trials)
