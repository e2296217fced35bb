"""Watches a plain run, and then tries fast runs of the same picture. Both ways of learning do."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from comfy.model_management import InterruptProcessingException
from comfy.sd import VAE

from ....cache_backends.auto.policy import StepPolicy
from ....cache_backends.profiles.profile import Conditions, DoesNotFit, Entry
from ....cache_backends.profiles.recording import DeviationRecorder, PathRecorder
from ...options import Options
from ...sampling.job import SamplingJob
from ...sampling.method import Evaluation, SampleAgain
from ..fidelity.scoring import Scorer
from .conditions import bands_of
from .policy_run import PolicyRun

LEAST_FREE = 0.005  # It is a share of the latent.


class WatchedRun(PolicyRun):
    def __init__(self, job: SamplingJob) -> None:
        self.path = PathRecorder(job.rehearsal.schedule, bands_of(job))
        super().__init__(self.path, job)
        self.history.keeps_first_answers = True
        self.extra_evaluations, self._job = 0, job
        self._denoised: torch.Tensor | None = None

    def evaluate(self, evaluation: Evaluation, x: torch.Tensor, options: Options) -> torch.Tensor:
        denoised = super().evaluate(evaluation, x, options)
        if len(self.path.samples) == len(self.path.schedule) and self._job.schedule.sigmas[-1] > 0:
            self._denoised = denoised.to("cpu", copy=True)
        return denoised

    def entry(self, conditions: Conditions, latent: torch.Tensor, run: str) -> Entry:
        """Returns what the plain run has shown."""
        if len(self.path.samples) != len(self.path.schedule):
            raise DoesNotFit("another node changed the steps while they ran. Remove it")
        if self._job.mask is not None and self._job.mask.square().mean() < LEAST_FREE:
            raise DoesNotFit("the mask leaves almost nothing to sample")
        statistics = self.path.statistics(len(latent))
        if not (latent.isfinite().all() and np.isfinite(statistics.products).all()):
            raise DoesNotFit("the latent holds NaN or infinity")
        return Entry(conditions, statistics, tuple(self.path.changes), (run,), ())

    def tried(
        self, policy: StepPolicy, entry: Entry, sample_again: SampleAgain, most: float = np.inf
    ) -> tuple[torch.Tensor, Entry]:
        """Returns a fast run's latent on the CPU, and `entry` with what the run has shown.

        It raises `TooCostly` rather than let all the trials take over `most` evaluations.
        """
        statistics, known = entry.statistics, self.history.kept_answers
        known = {} if statistics.roughness is None or self.history.is_hidden else known
        left = most - self.extra_evaluations + bool(known)
        recorder = DeviationRecorder(policy, self.path, statistics.roughness, left)
        try:
            fast = sample_again([PolicyRun(recorder, self._job, known)]).latent.cpu()
        finally:
            self.extra_evaluations += recorder.count - bool(known)
        if not (fast.isfinite().all() and np.isfinite(recorder.deviations).all()):
            raise DoesNotFit("a fast run of this picture gave NaN or infinity")
        deviations = statistics.deviations + len(fast) * recorder.deviations
        statistics = replace(statistics, deviations=deviations, roughness=recorder.roughness)
        return fast, replace(entry, statistics=statistics)

    def scorer(self, vae: VAE | None, plain: torch.Tensor) -> Scorer:
        """Decoding may unload the model, so this is for after sampling."""
        return Scorer(self._job, vae, plain.cpu(), self._denoised)

    def release(self) -> None:
        super().release()
        self.path.samples.clear()


@contextmanager
def keeping_the_picture(causes: list[str]) -> Iterator[None]:
    """Turns a failure to learn into a cause to report, since the picture itself is finished."""
    try:
        yield
    except DoesNotFit as cause:
        causes.append(str(cause))
    except InterruptProcessingException:  # It is an Exception in older ComfyUI.
        raise
    except Exception as error:
        logging.getLogger("slipstream").debug("Learning failed", exc_info=True)
        causes.append(f"of an error ({type(error).__name__}: {error})")
