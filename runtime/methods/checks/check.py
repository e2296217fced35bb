"""A check: several runs of one picture, of which the best judges the others."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from comfy.model_management import InterruptProcessingException
from comfy.sd import VAE

from ....cache_backends.deciding.records import FastRun, Recipe, Score, Settings
from ....cache_backends.profiles.profile import DoesNotFit
from ....cache_backends.profiles.recording import TooCostly
from ....cache_backends.profiles.stored import StoredEntry
from ...reporting.records import Note
from ...sampling.job import SamplingJob
from ...sampling.method import SampleAgain, Sampled, StartOver
from ...sampling.other_state import SKIPS, has_skipped_blocks
from ..diagnosis import BYPASSES_GUIDER
from ..fidelity.scoring import fidelities
from .recipes import RecipeRun

LEAST_FREE = 0.005  # It is a share of the latent.


class Check:
    """The sampler makes the `first` run. The scores are named after the `picture`."""

    def __init__(self, job: SamplingJob, first: RecipeRun, settings: Settings, picture: str):
        self.first = self.best = first
        first.history.keeps_first_answers = True
        self.extra_evaluations = 0
        self.notes: list[Note] = []
        self.results: dict[RecipeRun, torch.Tensor] = {}  # The latents are on the CPU.
        self._job, self._settings, self._picture, self._runs = job, settings, picture, [first]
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
            self.best = RecipeRun(self._job, Recipe(kind="plain", evaluations=count))
            self.best.evaluations = count
            raise DoesNotFit(f"{run.history.gave_up}, and it started over with the plain run")
        if all(call.stream is None for call in first.timeline.calls()):
            raise DoesNotFit(BYPASSES_GUIDER)
        if run.recorder.asked != len(run.recorder.schedule) or run.unforeseen_sigma is not None:
            raise DoesNotFit("another node changed the steps while they ran. Remove it")
        if has_skipped_blocks(first.timeline.calls()):
            raise DoesNotFit(SKIPS)
        if mask is not None and mask.square().mean() < LEAST_FREE:
            raise DoesNotFit("the mask leaves almost nothing to sample")
        if not first.latent.isfinite().all():
            raise DoesNotFit("the latent holds NaN or infinity")
        self._keep(run, first, is_best=True)

    def sample_plainly(self, again: SampleAgain) -> Sampled | None:
        """Makes the plain run, so that the first one becomes a trial."""
        count = self._settings.evaluations
        run = RecipeRun(self._job, Recipe(kind="plain", evaluations=count))
        if result := self._sample(run, again, count):
            self._keep(run, result, is_best=True)
        return result

    def attempt(
        self,
        recipe: Recipe,
        again: SampleAgain,
        room: float,
        entry: StoredEntry | None = None,
        nudges: bool = False,
    ) -> None:
        """Makes a trial of at most `room` evaluations.

        It has its first one from the first run, unless it `nudges` that to measure its noise.
        """
        known = None if nudges or self.first.history.is_hidden else self.first.history.kept_answers
        if known is None and recipe.evaluations > room:
            return
        run = RecipeRun(self._job, recipe, entry, known)
        run.recorder.nudges = nudges
        if result := self._sample(run, again, room):
            self._keep(run, result)

    def release(self) -> None:
        for run in self._runs:
            run.release()
            run.recorder.samples.clear()

    def described(self, run: RecipeRun) -> FastRun:
        """Where forecasts fail, a run takes more evaluations than its recipe says."""
        return FastRun(
            settings=self._settings,
            picture=self._picture,
            kind="profile" if run.entry else "default",
            evaluations=min(max(run.evaluations, 1), self._settings.evaluations - 1),
            forecast_db=run.forecast_db,
        )

    def scores(self, vae: VAE | None, plain: torch.Tensor | None = None) -> list[Score]:
        """`plain` is the plain run's latent, if another node has made that.

        Decoding may unload the model, so this is for after sampling.
        """
        results = dict(self.results)
        against_half = plain is None and self.best.recipe.kind != "plain"
        if plain is None or self.best.recipe.kind == "plain":
            plain = results.pop(self.best, None)
        if plain is None or not results:
            return []
        base = plain if self._denoised is None else self._denoised
        found, cause = fidelities(self._job, vae, base, [x - plain for x in results.values()])
        if cause:
            self.notes.append(Note(f"It judged the latent, because {cause}.", cause.is_fault))
        return [
            Score(
                **dict(self.described(run)),
                decibels=fidelity.decibels,
                detail=fidelity.detail and min(fidelity.detail, 100.0),
                on_latent=cause is not None,
                against_half=against_half,
            )
            for run, fidelity in zip(results, found, strict=True)
        ]

    def _sample(self, run: RecipeRun, again: SampleAgain, room: float) -> Sampled | None:
        self._runs.append(run)
        shared = 1 if run.history.first_answers else 0
        run.recorder.most = int(room) + shared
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
