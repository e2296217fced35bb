"""The one learning loop: several runs of one picture, of which the best judges the others."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from comfy.model_management import InterruptProcessingException
from comfy.sd import VAE

from ....cache_backends.learning.records import Picture, Recipe, Score
from ....cache_backends.profiles.profile import Conditions, DoesNotFit, Entry
from ....cache_backends.profiles.recording import TooCostly
from ....cache_backends.profiles.stored import StoredEntry
from ...reporting.records import Note
from ...sampling.job import SamplingJob
from ...sampling.method import SampleAgain, Sampled, StartOver
from ..diagnosis import BYPASSES_GUIDER
from ..fidelity.scoring import fidelities
from .conditions import response_of, run_hash
from .recipes import RecipeRun

LEAST_FREE = 0.005  # It is a share of the latent.
MOST_PICTURES = 4  # Only this many of a batch leave a score.


class Audit:
    """The sampler makes the first run, by `recipe`. `entry` is the profile that fits the job."""

    def __init__(self, job: SamplingJob, recipe: Recipe, entry: StoredEntry | None) -> None:
        self.first = self.best = RecipeRun(job, recipe, entry if recipe.entry else None)
        self.first.history.keeps_first_answers = True
        self.extra_evaluations = 0
        self.notes: list[Note] = []
        self.learned: Entry | None = None  # It is what this picture adds to a profile.
        self._job, self._entry, self.runs = job, entry, [self.first]
        self._roughness = np.array(entry.roughness) if entry and entry.roughness else None
        self.results: dict[RecipeRun, torch.Tensor] = {}  # The latents are on the CPU.
        self._denoised: torch.Tensor | None = None

    @property
    def spent(self) -> int:
        return self.first.evaluations + self.extra_evaluations

    def begin(self, first: Sampled) -> None:
        """Takes the first run's result. Raises `DoesNotFit` if nothing can be learned from it."""
        run, mask = self.first, self._job.mask
        run.drop_policy()
        if run.has_started_over:  # `first` is the plain run, which nothing has watched.
            self.extra_evaluations = count = len(first.timeline.evaluations)
            self.best = self._new_run(Recipe(kind="plain", evaluations=count), shares=False)
            self.best.evaluations = count
            raise DoesNotFit(f"{run.history.gave_up}, and it started over with the plain run")
        if all(call.stream is None for call in first.timeline.calls()):
            raise DoesNotFit(BYPASSES_GUIDER)
        if run.recorder.asked != len(run.recorder.schedule) or run.unforeseen_sigma is not None:
            raise DoesNotFit("another node changed the steps while they ran. Remove it")
        if mask is not None and mask.square().mean() < LEAST_FREE:
            raise DoesNotFit("the mask leaves almost nothing to sample")
        if not first.latent.isfinite().all():
            raise DoesNotFit("the latent holds NaN or infinity")
        self._keep(run, first, is_best=True)

    def improve(self, recipe: Recipe, again: SampleAgain, most: float) -> Sampled | None:
        """Makes a better run, so that the first one becomes a trial."""
        run = self._new_run(recipe, shares=False)  # Its timeline is reported, so it must be whole.
        result = self._sample(run, again, most)
        if result is None or run.failure:
            return None
        self._keep(run, result, is_best=True)
        return result

    def attempt(self, recipe: Recipe, again: SampleAgain, most: float) -> None:
        """Makes a trial, unless the extra evaluations would then come to over `most`."""
        room = most - self.extra_evaluations
        # A trial has the first evaluation from the first run, unless it measures the noise there.
        is_measured = self._roughness is not None or any(r.recorder.nudges for r in self.runs)
        nudges = not (is_measured or self._job.rehearsal.response is None)
        nudges &= recipe.evaluations <= room
        shares = not (nudges or self.first.history.is_hidden)
        if recipe.evaluations - shares > room:
            return
        run = self._new_run(recipe, shares)
        run.recorder.nudges = nudges
        if result := self._sample(run, again, most):
            self._keep(run, result)

    def end(self, conditions: Conditions) -> None:
        """Adds up what the runs have shown of the model's path, while their samples are there."""
        job, best = self._job, self.best.recorder
        trials = [run.recorder for run in self.results if run is not self.best]
        try:
            response_of(job)
        except DoesNotFit:
            return
        found = best.statistics(trials, len(self._job.noise), self._roughness)
        if found and np.isfinite(found.products).all() and np.isfinite(found.deviations).all():
            self.learned = Entry(conditions, found, tuple(best.changes), (run_hash(job),))

    def release(self) -> None:
        for run in self.runs:
            run.release()
            run.recorder.samples.clear()

    def scores(
        self, vae: VAE | None, picture: Picture, plain: torch.Tensor | None = None
    ) -> list[Score]:
        """`plain` is the plain run's latent, if another node has made that.

        Decoding may unload the model, so this is for after sampling.
        """
        results, is_half = dict(self.results), self.best.recipe.kind != "plain"
        best = plain if plain is not None and is_half else results.pop(self.best, torch.empty(0))
        errors = [each - best for each in results.values()]
        base = best if self._denoised is None else self._denoised
        found, cause = fidelities(self._job, vae, base, errors) if errors else ([], None)
        if cause:
            self.notes.append(Note(f"It judged the latent, because {cause}.", cause.is_fault))
        return [
            Score.model_validate(
                {
                    "job": picture.job,
                    "prompt": picture.prompt,
                    "picture": run_hash(self._job),
                    "kind": run.recipe.kind,
                    "evaluations": run.recipe.evaluations,
                    "learned_from": run.entry.pictures if run.entry else 0,
                    "decibels": fidelity.decibels[:MOST_PICTURES],
                    "detail": fidelity.detail and min(fidelity.detail, 100.0),
                    "difficulty": run.difficulty,
                    "against_half": is_half and plain is None,
                    "on_latent": cause is not None,
                }
            )
            for run, fidelity in zip(results, found, strict=True)
        ]

    def _new_run(self, recipe: Recipe, shares: bool) -> RecipeRun:
        known = self.first.history.kept_answers if shares else None
        self.runs.append(RecipeRun(self._job, recipe, self._entry if recipe.entry else None, known))
        return self.runs[-1]

    def _sample(self, run: RecipeRun, again: SampleAgain, most: float) -> Sampled | None:
        shared = bool(run.history.first_answers)
        run.recorder.most = most - self.extra_evaluations + shared
        try:
            result = again([run])
        except (TooCostly, StartOver):  # Its forecasts failed.
            return None
        finally:
            self.extra_evaluations += max(0, run.evaluations - shared)
        if not result.latent.isfinite().all():
            raise DoesNotFit("a fast run of this picture gave NaN or infinity")
        return result

    def _keep(self, run: RecipeRun, result: Sampled, is_best: bool = False) -> None:
        self.results[run] = result.latent.cpu()
        if is_best:
            # Where noise is left in, errors are added to the denoised latent, as if later steps
            # passed all of them into the picture.
            self.best, denoised = run, result.denoised if self._job.schedule.sigmas[-1] else None
            self._denoised = None if denoised is None else denoised.cpu()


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
