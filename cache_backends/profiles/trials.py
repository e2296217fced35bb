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


def latent_psnr(bands: Bands, plain: torch.Tensor, fast: torch.Tensor) -> float:
    """Returns the worst track's PSNR against each picture's own range, as a mean over pictures."""
    figures = []
    for wanted, found in zip(bands.tracks(plain), bands.tracks(fast), strict=True):
        peak = wanted.amax((1, 2)) - wanted.amin((1, 2))
        decibels = 10 * (peak**2 / (found - wanted).square().mean((1, 2))).log10()
        figures.append(float(decibels.nan_to_num(HIGHEST_DB).clamp(0, HIGHEST_DB).mean()))
    return round(min(figures), 2)


def expected_psnr(trials: tuple[Trial, ...]) -> dict[int, tuple[float, int]]:
    """Maps each budget to the mean PSNR on pictures not yet learned from, and their count."""
    expected = {}
    for budget in sorted({trial.evaluations for trial in trials}, reverse=True):
        own = [
            (t.psnr, t.pictures) for t in trials if t.evaluations == budget and t.psnr is not None
        ]
        if latest := own[-LATEST_TRIALS:]:
            pictures = sum(count for _, count in latest)
            expected[budget] = (sum(psnr * count for psnr, count in latest) / pictures, pictures)
    return expected


def improvement_db(before: Planner, after: Planner) -> float:
    """Returns the new plan's gain over the old one, with both simulated on all that is known."""
    budget = max(2, after.evaluations // (2 if after.evaluations < FEW_STEPS else 4))
    old, new = (after.error_of(planner.plan(budget)) + 1e-30 for planner in (before, after))
    return max(0.0, 10 * math.log10(old / new))
