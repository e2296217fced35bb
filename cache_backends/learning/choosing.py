"""Turns a model's scores into what each way of sampling would keep, and picks the cheapest."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .records import FastKind, Job, Score, Sketch, Trial
from .regression import Prediction, Regression, priors

# One picture in ten may be under the fidelity. It aims a little lower, since the cheapest of many
# estimates tends to be a lucky one.
SHARE_UNDER = 0.07
LEAST_DETAIL = 0.9
SURPRISE = 2.0  # A result that is this many scales from its median was not expected.
DECIBELS = (10, 60)  # Unrelated pictures score the first, and rounding to bytes costs the second.
NO_LOSS = 0.02  # A loss of detail under this is noise.

# Each result is taken on a scale on which its scatter is about the same at any level.
RESULTS: dict[str, Callable[[Score], Sequence[float]]] = {
    "decibels": lambda s: np.clip(s.decibels, *DECIBELS).tolist(),
    "detail": lambda s: [] if s.detail is None else [math.log(max(1 - s.detail, NO_LOSS))],
    "difficulty": lambda s: [] if s.difficulty is None else [s.difficulty],
}


def budgets_for(count: int, least: int = 2) -> range:
    """Beyond three quarters of a long run, little is saved and no trial is affordable."""
    return range(max(2, least), min(count, max(12, count * 3 // 4 + 1)))


def rows_of(result: str, scores: Sequence[Score]) -> tuple[list[Trial], list[float]]:
    """Gives each picture of a batch a row of its own."""
    rows = [
        (
            score.model_copy(update={"picture": f"{score.picture} {index}"}) if index else score,
            value,
        )
        for score in scores
        for index, value in enumerate(RESULTS[result](score))
    ]
    return [trial for trial, _ in rows], [value for _, value in rows]


def predicted(result: str, scores: Sequence[Score], trials: Sequence[Trial]) -> Prediction:
    return Regression(priors()[result]).fit(*rows_of(result, scores)).predict(trials)


def surprise(result: str, scores: Sequence[Score], new: Sequence[Score]) -> float:
    """Returns by how many scales the `new` results lie over what `scores` led it to expect."""
    trials, values = rows_of(result, new)
    if not trials:
        return 0.0
    expected = predicted(result, scores, trials)
    return float(np.mean((values - expected.median) / expected.scale))


@dataclass(frozen=True)
class Estimate:
    kind: FastKind
    evaluations: int
    median: float
    fifth: float  # Four pictures in five keep this.
    tenth_percentile: float
    detail: float


class Chooser:
    def __init__(
        self, scores: Sequence[Score], job: Job, prompt: Sketch, learned_from: int
    ) -> None:
        """`learned_from` counts the pictures in the profile that fits the job."""
        self.job, self._prompt, self._learned_from = job, prompt, learned_from
        own = [each for each in scores if each.job.model == job.model]
        # A latent's dB are on another scale, so they count only where no picture could be scored.
        on_latent = {each.on_latent for each in own if each.job.extras == job.extras} == {True}
        own = [each for each in own if each.on_latent == on_latent]
        halves, plains = ([s for s in own if s.against_half == flag] for flag in (True, False))
        # Two fast runs may be off alike, which only a plain run shows.
        self.trusts_half = not halves or surprise("decibels", halves, plains) > -SURPRISE
        self.scores = own if self.trusts_half else plains

    def trial(self, kind: FastKind, evaluations: int) -> Trial:
        return Trial(
            job=self.job,
            prompt=self._prompt,
            picture="",
            kind=kind,
            evaluations=evaluations,
            learned_from=self._learned_from * (kind == "profile"),
        )

    def has_scored(self, kind: FastKind) -> bool:
        return any((s.kind, s.job.adds_noise) == (kind, self.job.adds_noise) for s in self.scores)

    def estimates(self, options: Sequence[tuple[FastKind, int]]) -> list[Estimate]:
        if not options:
            return []
        trials = [self.trial(*option) for option in options]
        decibels = predicted("decibels", self.scores, trials)
        figures = [
            decibels.quantile(share).clip(max=DECIBELS[1])
            for share in (0.5, 2.5 * SHARE_UNDER, SHARE_UNDER)
        ]
        figures.append(1 - np.exp(predicted("detail", self.scores, trials).median))
        rows = zip(options, np.transpose(figures).tolist(), strict=True)
        return [Estimate(*option, *row) for option, row in rows]


def cheapest(
    estimates: Sequence[Estimate], target: float, guards_detail: bool, by: str = "tenth_percentile"
) -> Estimate | None:
    good = [each for each in estimates if getattr(each, by) >= target]
    good = [each for each in good if each.detail >= LEAST_DETAIL or not guards_detail]
    return min(good, key=lambda each: (each.evaluations, -getattr(each, by)), default=None)
