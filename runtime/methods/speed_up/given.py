"""Finds the recipe that a picture had before, or that the plan input insists on."""

from ....cache_backends.learning.learned import Learned, Pin, PlanPart
from ....cache_backends.learning.records import Picture, Recipe
from ....cache_backends.profiles.profile import Conditions
from .report import Outcome


def differences(part: PlanPart, pin: Pin, run: Conditions) -> list[str]:
    entry = part.named(pin.recipe.entry)
    return list(pin.conditions.differences(run, bool(entry and entry.changes)))


def pins_for(part: PlanPart, run: Conditions, outcome: Outcome) -> list[Pin]:
    """Returns those that fit. If the plan is pinned and none does, it raises a ValueError."""
    fitting = [pin for pin in part.pins if not differences(part, pin, run)]
    pins = [pin for pin in fitting if pin.fidelity == outcome.fidelity]
    if pins or outcome.state != "pinned":
        return pins
    cause = "it is for another model"
    if fitting:
        cause = f"it is for a fidelity of {fitting[0].fidelity:g}, and this is {outcome.fidelity:g}"
    elif part.pins:
        found = min((differences(part, pin, run) for pin in part.pins), key=len)
        cause = f"it was learned {found[0]}"
    remedy = "Undo that change, or begin the plan with carried: to let it adapt"
    raise ValueError(f"Speed Up's pinned plan does not fit, because {cause}. {remedy}.")


def given_recipe(
    part: PlanPart, pins: list[Pin], stored: Learned, picture: Picture, run: str, outcome: Outcome
) -> Recipe | None:
    """`run` is the hash by which a plan of version 1 knows its picture."""
    is_pinned = outcome.state == "pinned"
    pins = [p for p in pins if is_pinned or (p.binds in ("", run) and p.target >= outcome.target)]
    # Two samplers may fit one pin, so the one for this very picture comes first.
    pins.sort(key=lambda pin: (abs(pin.target - outcome.target), pin.binds != run))
    carried, own = (
        [each for each in known.pictures if each.is_again(picture)] for known in (part, stored)
    )
    candidates: list[Picture | Pin] = [*carried, *pins, *own]
    if not candidates:
        return None
    outcome.is_repeat = isinstance(candidates[0], Picture)
    outcome.is_old_plan = not (outcome.is_repeat or is_pinned)
    outcome.state = "carried" if (carried or pins) and not is_pinned else outcome.state
    return candidates[0].recipe
