"""Turns a model's scores and recent runs into what each way of sampling would keep.

Only a check gives a run's dB, but every run shows how far its forecasts missed. So one regression
predicts the misses, from all runs. A second one predicts the dB from the misses, from the scores.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean

import numpy as np

from .records import FastRun, Score, Settings
from .regression import Design, Prior, distances, likeness, predicted, priors

DECIBELS = (10, 60)  # Unrelated pictures score the first, and rounding to bytes costs the second.
NO_LOSS = 0.02  # A loss of detail under this is noise.
SELDOM = 0.02  # It is a share of pictures.
NEAR_BUDGET = math.log(1.5)


def forecast_decibels(misses: Sequence[tuple[float, float, float]], share: float) -> float | None:
    """Returns how small a run's error is by its own account, in dB from an arbitrary zero.

    Each miss comes with the times at the ends of its gap. The run computed this `share`.
    """
    square = (1 - share) * sum((miss * (a**2 - b**2) / 2) ** 2 for miss, a, b in misses)
    return round(min(max(-10 * math.log10(square), -100), 200), 2) if square > 0 else None


def observations(runs: Sequence[FastRun]) -> tuple[Design, dict[str, np.ndarray]]:
    """Gives each picture of a batch a row. A result that a run does not have is NaN."""
    rows, results = [], []
    for run in runs:
        score = run if isinstance(run, Score) else None
        # On this scale, detail scatters about as much at any level.
        loss = math.log(max(1 - score.detail, NO_LOSS)) if score and score.detail else None
        for index, decibels in enumerate(score.decibels if score else [None]):
            name = {"picture": f"{run.picture} {index}"}
            rows.append(run.model_copy(update=name) if index else run)
            results.append((run.forecast_db, decibels, loss))
    forecasts, decibels_, losses = np.array(results, float).T
    found = {"forecasts": forecasts, "decibels": decibels_.clip(*DECIBELS), "detail": losses}
    return Design(rows), found


def add_forecasts(design: Design, forecasts: np.ndarray, prior: Prior) -> np.ndarray:
    """Gives the design each run's misses, known or predicted. Returns the doubt about them."""
    expected = predicted(prior, design, forecasts)
    can_have = design.features["holding"] == 0
    design.add_forecasts((expected.median - design.mean(prior)) * can_have)
    return expected.scale * can_have


@dataclass(frozen=True)
class Estimate:
    evaluations: int
    median: float
    safe: float  # Only the share that was asked for stays under these dB.
    detail: float  # Only that share keeps less detail than this.


def estimates(
    known: Sequence[FastRun], runs: Sequence[FastRun], share_under: float = 0.1
) -> list[Estimate]:
    """`known` holds scores and unchecked runs. `runs` may be finished, or only thought of."""
    if not runs:
        return []
    design, results = observations([*known, *runs])
    doubt = add_forecasts(design, results["forecasts"], priors()["forecasts"])
    decibels, loss = (predicted(priors()[n], design, results[n]) for n in ("decibels", "detail"))
    doubt *= priors()["decibels"].weights["forecasts"]
    decibels = replace(decibels, scale=np.hypot(decibels.scale, doubt))
    safe, detail = decibels.quantile(share_under), 1 - np.exp(loss.quantile(1 - share_under))
    figures = np.array([decibels.median, safe, detail]).clip(max=DECIBELS[1])
    rows = zip(runs, figures.T[-len(runs) :].tolist(), strict=True)
    return [Estimate(run.evaluations, *row) for run, row in rows]


def falls_short(own: Sequence[Score], others: Sequence[Score]) -> bool:
    """Tells whether scores are, on average, under what the others would seldom give."""
    runs = [each.unscored() for each in own]
    pairs = zip(own, estimates(others, runs, SELDOM), strict=True)
    return sum(fmean(score.decibels) - estimate.safe for score, estimate in pairs) < 0


def paired_loss(scores: Sequence[Score], budget: int) -> float:
    """Returns by how many dB a profile was under the default policy on the same pictures.

    Only runs of one budget are a pair, and only those near `budget` count.
    """
    own = [each for each in scores if abs(math.log(each.evaluations / budget)) < NEAR_BUDGET]
    losses = [
        fmean(rival.decibels) - fmean(each.decibels)
        for each, rival in product(own, own)
        if (each.kind, rival.kind) == ("profile", "default")
        if (each.picture, each.evaluations) == (rival.picture, rival.evaluations)
    ]
    return fmean(losses or [0])


def comparable(scores: Sequence[Score], settings: Settings) -> list[Score]:
    """A latent's dB are on another scale, so they count only where no picture could be scored."""
    own = [each for each in scores if each.settings.model == settings.model]
    return [each for each in own if not each.on_latent] or own


def near(settings: Settings, scores: Sequence[Score]) -> list[Score]:
    """Returns the scores that share at least half of these settings' own effects."""
    squares = distances([settings, *(each.settings for each in scores)])
    shares = likeness(priors()["decibels"], squares)[0, 1:]
    pairs = zip(scores, shares, strict=True)
    return [each for each, share in pairs if share >= 0.5 and each.settings.model == settings.model]
