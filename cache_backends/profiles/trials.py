"""The fast runs that learning tries: which to make, and what they show."""

import math
from collections import Counter
from statistics import fmean

import torch

from .bands import Bands
from .planning import Planner
from .profile import Trial

SPEEDUPS = (2, 3, 4, 5, 6)
FEW_STEP_SPEEDUPS, FEW_STEPS = (1.3, 1.6, 2, 2.6, 3, 4), 16
HIGHEST_DB = 80.0  # It stands for equal latents.
# Most pictures vary by 3 to 5 dB. But on some models one in ten tips over into another picture,
# which a few trials seldom see. This spread allows for that, and counts as so many pictures.
PRIOR_SPREAD, PRIOR_PICTURES = 8.0, 12
LATEST_TRIALS = 4  # A figure rests on only this many, since early ones tried a poorer profile.


def lowest_speedup(evaluations: int) -> float:
    return min(FEW_STEP_SPEEDUPS if evaluations < FEW_STEPS else SPEEDUPS)


def next_budgets(evaluations: int, earlier: tuple[Trial, ...], least: int) -> dict[int, bool]:
    """Returns the budgets that were tried least, as many as one more run's evaluations pay for.

    One of them may be marked, to try the default policy too. That needs at least `least`.
    """
    speedups = FEW_STEP_SPEEDUPS if evaluations < FEW_STEPS else SPEEDUPS
    wanted = {max(2, math.floor(evaluations / speedup)) for speedup in speedups}
    tried = Counter(trial.evaluations for trial in earlier)
    # A trial's first evaluation is the plain run's own, but the very first trial makes it again.
    left, chosen = evaluations - (not earlier), dict[int, bool]()
    compared = Counter(trial.evaluations for trial in earlier if trial.default_psnr is not None)
    affordable = [budget for budget in wanted if budget >= least and 2 * (budget - 1) <= left]
    if earlier and affordable:
        budget = min(affordable, key=lambda budget: (compared[budget], budget))
        chosen[budget], left = True, left - 2 * (budget - 1)
    for budget in sorted(wanted - set(chosen), key=lambda budget: (tried[budget], budget)):
        if budget - 1 <= left:
            chosen[budget], left = False, left - (budget - 1)
    return dict(sorted(chosen.items()))


def lead_over_default(trials: tuple[Trial, ...], budget: int) -> float | None:
    """Returns the profile's mean lead in dB in its latest comparisons at about this budget."""
    leads = [
        trial.psnr - trial.default_psnr
        for trial in trials
        if trial.psnr is not None and trial.default_psnr is not None
        if max(trial.evaluations, budget) <= 2 * min(trial.evaluations, budget)
    ]
    return fmean(leads[-LATEST_TRIALS:]) if leads else None


def track_psnrs(bands: Bands, plain: torch.Tensor, fast: torch.Tensor) -> torch.Tensor:
    """Returns PSNRs of the latent against each picture's own range, as (tracks, pictures)."""
    figures = []
    for wanted, found in zip(bands.tracks(plain), bands.tracks(fast), strict=True):
        peak = wanted.amax((1, 2)) - wanted.amin((1, 2))
        figures.append(10 * (peak**2 / (found - wanted).square().mean((1, 2))).log10())
    return torch.stack(figures).nan_to_num(HIGHEST_DB).clamp(0, HIGHEST_DB)


def latent_psnr(bands: Bands, plain: torch.Tensor, fast: torch.Tensor) -> float:
    """Returns the worst track's mean over the pictures."""
    return round(float(track_psnrs(bands, plain, fast).mean(1).min()), 2)


def latest_decibels(trials: tuple[Trial, ...]) -> dict[int, list[float]]:
    """Maps each budget, the largest first, to the PSNRs of pictures not yet learned from."""
    scored = [trial for trial in trials if trial.decibels]
    budgets = sorted({trial.evaluations for trial in scored}, reverse=True)
    latest = {b: [t for t in scored if t.evaluations == b][-LATEST_TRIALS:] for b in budgets}
    return {budget: [each for t in own for each in t.decibels] for budget, own in latest.items()}


def margin_of(decibels: list[float]) -> float:
    """Returns how far under the mean of these few pictures the tenth percentile of all may lie.

    It is the prediction interval of a normal distribution, whose spread is pooled with a prior.
    """
    count, mean = len(decibels), fmean(decibels)
    squares = PRIOR_PICTURES * PRIOR_SPREAD**2 + sum((each - mean) ** 2 for each in decibels)
    return 1.28 * math.sqrt(squares / (PRIOR_PICTURES + count - 1) * (1 + 1 / count))


def improvement_db(before: Planner, after: Planner) -> float:
    """Returns the new plan's gain over the old one, with both simulated on all that is known."""
    budget = max(2, after.evaluations // (2 if after.evaluations < FEW_STEPS else 4))
    old, new = (after.error_of(planner.plan(budget)) + 1e-30 for planner in (before, after))
    return max(0.0, 10 * math.log10(old / new))
