"""Finds the recipe that a picture had before, or that a pinned plan insists on."""

from collections.abc import Iterator, Sequence

from ....cache_backends.deciding.learned import Learned, Pin, PlanPart
from ....cache_backends.deciding.records import Fingerprint
from ....cache_backends.profiles.profile import Conditions, DoesNotFit
from ...sampling.job import SamplingJob
from ..checks.recipes import RecipeRun


def repeats(job: SamplingJob, known: Learned, names: Sequence[Fingerprint]) -> Iterator[RecipeRun]:
    """Yields runs that make this picture as before. What does not fit is passed over."""
    for picture in reversed(known.pictures):
        if any(map(picture.fingerprint.matches, names)):
            try:
                yield RecipeRun(job, picture.recipe, known.named(picture.recipe.entry))
            except DoesNotFit:
                continue


def fitting_pins(part: PlanPart, run: Conditions, fidelity: float) -> list[Pin]:
    return [p for p in part.pins if p.fidelity == fidelity and not _differences(part, p, run)]


def pinned_run(
    job: SamplingJob, part: PlanPart, run: Conditions, fidelity: float, target: float
) -> RecipeRun:
    """Raises a ValueError that says why, if no pin fits."""
    if pins := fitting_pins(part, run, fidelity):
        recipe = min(pins, key=lambda pin: abs(pin.target - target)).recipe
        try:
            return RecipeRun(job, recipe, part.named(recipe.entry))
        except DoesNotFit as cause:
            raise ValueError(f"Speed Up cannot follow its plan: {cause}. Empty it.") from cause
    nearest = min(part.pins, key=lambda pin: len(_differences(part, pin, run)), default=None)
    if nearest is None:
        why = "it is for another model"
    elif found := _differences(part, nearest, run):
        why = f"it was learned {found[0]}"
    else:
        why = f"it is for a fidelity of {nearest.fidelity:g}, and this is {fidelity:g}"
    remedy = "Undo that change, or begin the plan with carried: to let it adapt"
    raise ValueError(f"Speed Up's pinned plan does not fit, because {why}. {remedy}.")


def _differences(part: PlanPart, pin: Pin, run: Conditions) -> list[str]:
    entry = part.named(pin.recipe.entry)
    return list(pin.conditions.differences(run, bool(entry and entry.changes)))
