"""Learn Auto Cache Profile: watches the plain run, tries fast runs of it, and adds to the file."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from comfy.model_management import InterruptProcessingException
from comfy.model_patcher import ModelPatcher

from ....cache_backends.auto.default import default_policy
from ....cache_backends.auto.placement import least_evaluations
from ....cache_backends.auto.policy import StepPolicy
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
        self._watching, self.samples_again = PolicyRun(self._path, job), True
        self._watching.history.keeps_first_answers = True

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
        least = least_evaluations(path.schedule)
        tried = before.trials if before else ()
        for budget, is_compared in next_budgets(len(path.schedule), tried, least).items():
            new = self._with_trial(new, before, budget, is_compared, latent, sample_again)
        after = profile_files.add(self._name, new).for_run(self._conditions, changes)
        progress.entry = after
        if before:
            progress.improvement_db = improvement_db(self._planner(before), self._planner(after))

    def _planner(self, entry: Entry) -> Planner:
        return Planner(
            entry.statistics, self._path.schedule, response_of(self._job), not entry.changes
        )

    def _with_trial(
        self,
        new: Entry,
        before: Entry | None,
        budget: int,
        is_compared: bool,
        plain: torch.Tensor,
        sample_again: SampleAgain,
    ) -> Entry:
        """Adds a fast run that is planned from earlier pictures, so that its figure is honest."""
        job, path = self._job, self._path
        response, roughness = (
            response_of(job),
            (before + new if before else new).statistics.roughness,
        )
        # The first picture's trials keep to the sampler's sigmas, where they show the gains.
        planner = (
            self._planner(before)
            if before
            else Planner(new.statistics, path.schedule, response, False)
        )
        policy = ProfilePolicy(
            planner.plan(budget), path.schedule, response, path.bands, job.mask, None
        )
        recorder = DeviationRecorder(policy, path, roughness)
        psnr = self._tried(recorder, roughness is not None, plain, sample_again)
        if not np.isfinite(recorder.deviations).all():
            raise DoesNotFit("a fast run of this picture gave NaN or infinity")
        trial = Trial(budget, len(plain), psnr if before else None)
        if is_compared:
            default = default_policy(path.schedule, response, budget, job.mask)
            trial = replace(trial, default_psnr=self._tried(default, True, plain, sample_again))
        deviations = new.statistics.deviations + len(plain) * recorder.deviations
        statistics = replace(new.statistics, deviations=deviations, roughness=recorder.roughness)
        return replace(new, statistics=statistics, trials=(*new.trials, trial))

    def _tried(
        self, policy: StepPolicy, starts_alike: bool, plain: torch.Tensor, sample_again: SampleAgain
    ) -> float:
        assert self._watching is not None
        known = self._watching.history.kept_answers if starts_alike else None
        fast = sample_again([PolicyRun(policy, self._job, known)])
        self._progress.extra_evaluations += fast.timeline.real_evaluations()
        if not fast.latent.isfinite().all():
            raise DoesNotFit("a fast run of this picture gave NaN or infinity")
        return latent_psnr(self._path.bands, plain, fast.latent)
