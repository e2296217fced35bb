"""What Speed Up says after a run, in words and as fields. docs/report-format.md lists them."""

import math
from dataclasses import asdict, dataclass, field

import torch

from ....cache_backends.learning.advice import DRAFT_DB, Adviser
from ....cache_backends.learning.records import Forecasts, Kind, Recipe, Score
from ...blocks.memory import MemoryPlan
from ...reporting.records import Note, counted, method_report
from ...sampling.timeline import Timeline
from ..cache import CacheReport, not_finite
from ..learning.curve import CurvePoint, curve_of

KINDS = {"profile": "a learned profile", "default": "the default policy", "shorter": "fewer steps"}
# They rest on what others report of FLUX, Wan and H3. A test holds docs/speed-up.md to them.
MEANINGS = {
    35: "closer than most real models repeat themselves, so little can be skipped",
    28: "about the change that another attention kernel makes",
    25: "about the change that int8 weights make",
    20: f"about the change that fp8 weights make. Up to {DRAFT_DB:g} it is a draft, and may blur",
}


@dataclass
class Outcome:
    fidelity: float
    samplers: int  # This many share what the final picture may lose.
    replaced: str | None
    memory: MemoryPlan | None
    state: str = "settled"  # Or it is "learning", "carried" or "pinned".
    recipe: Recipe | None = None  # The delivered picture was made by it.
    is_repeat: bool = False
    is_old_plan: bool = False
    plan_fits: bool | None = None
    forecasts: Forecasts = "usual"  # It tells of the first run.
    failure: str = ""  # It tells of the delivered run's forecasts.
    tried: list[Kind] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    extra_evaluations: int = 0
    causes: list[str] = field(default_factory=list)  # They say why it could learn nothing.
    faults: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    @property
    def target(self) -> float:
        """It is what this sampler must keep."""
        return round(self.fidelity + self.shared, 2)

    @property
    def shared(self) -> float:
        return 10 * math.log10(self.samplers)


class SpeedUpReport(CacheReport):
    state: str
    used: str
    evaluations: int
    plain_evaluations: int
    extra_evaluations: int
    later_evaluations: int
    estimate: float | None
    expected: list[CurvePoint]
    checked_pictures: int
    can_gain: bool
    less_work_so_far: float | None
    cannot_learn: str | None
    plan_fits: bool | None
    plan: str | None
    carried_plan: str | None


def speed_up_report(
    outcome: Outcome, adviser: Adviser | None, timeline: Timeline, latent: torch.Tensor
) -> SpeedUpReport:
    real, count = timeline.real_evaluations(), len(timeline.evaluations)
    estimate = _estimate(outcome, adviser) if adviser else None
    if not latent.isfinite().all():
        notes = [not_finite(count - real, count)]
    elif adviser is None:
        notes = [Note(f"it gave the plain picture, because {outcome.causes[0]}.", is_warning=True)]
    else:
        notes = _this_picture(outcome, real, count, estimate) + _prospects(outcome, adviser)
    notes += [Note(fault, is_warning=True) for fault in outcome.faults]
    if outcome.replaced:
        notes.append(Note(f"It replaced the {outcome.replaced} that an earlier node put on."))
    choice = adviser and adviser.choice
    return {
        "name": "Speed Up",
        "settings": {"fidelity": outcome.fidelity},
        "polynomial": None,
        "signal": None,
        "memory": asdict(outcome.memory) if outcome.memory else None,
        "state": outcome.state if adviser else "off",
        "used": outcome.recipe.kind if outcome.recipe else "plain",
        "evaluations": real,
        "plain_evaluations": count,
        "extra_evaluations": outcome.extra_evaluations,
        "later_evaluations": choice.evaluations if choice else count,
        "estimate": estimate,
        "expected": curve_of(adviser.scored, count, outcome.shared) if adviser else [],
        "checked_pictures": adviser.checked_pictures if adviser else 0,
        "can_gain": bool(adviser and adviser.can_gain()),
        "less_work_so_far": adviser.less_work() if adviser else None,
        "cannot_learn": next(iter(outcome.causes), None),
        "plan_fits": outcome.plan_fits,
        "plan": None,
        "carried_plan": None,
        **method_report("Speed Up:", *notes),
    }


def _estimate(outcome: Outcome, adviser: Adviser) -> float | None:
    """Returns this picture's likely PSNR, or None where it is the plain one or nothing is known."""
    recipe = outcome.recipe
    if recipe is None or recipe.kind == "plain" or outcome.failure:
        return None
    if not adviser.chooser.has_scored(recipe.kind):
        return None
    (estimate,) = adviser.chooser.estimates([(recipe.kind, recipe.evaluations)])
    return round(estimate.median - outcome.shared, 1)


def _this_picture(outcome: Outcome, real: int, count: int, estimate: float | None) -> list[Note]:
    kind = outcome.recipe.kind if outcome.recipe else "plain"
    if kind == "plain" or real >= count:
        notes = [Note("this is the plain picture.")]
    else:
        work = f"{real} of {count} evaluations, {count / max(real, 1):.1f}x less work"
        notes = [Note(f"ran {work}, by {KINDS[kind]}.")]
    if outcome.is_repeat:
        notes.append(Note("That is how it made this seed's picture before."))
    if outcome.is_old_plan:
        notes.append(Note("It follows a plan of Slipstream 0.2. Empty plan to let it learn on."))
    if estimate is not None:
        notes.append(Note(f"This picture should have about {estimate:.0f} dB."))
    is_unchecked = kind != "plain" and real < count and not outcome.scores
    if is_unchecked and (outcome.failure or outcome.forecasts == "unusual"):
        cause = outcome.failure or "its forecasts were not as good or bad as usual"
        notes.append(Note(f"it may be under your fidelity, since {cause}.", bool(outcome.failure)))
    if outcome.extra_evaluations:
        kept = (f", and {s.evaluations} kept {min(s.decibels):.0f} dB" for s in outcome.scores[:1])
        extra = counted(outcome.extra_evaluations, "more evaluation")
        notes.append(Note(f"Checking a faster run of it took {extra}{next(kept, '')}."))
    if outcome.causes:
        notes.append(Note(f"it learned nothing, because {outcome.causes[0]}.", is_warning=True))
    return notes + outcome.notes


def _prospects(outcome: Outcome, adviser: Adviser) -> list[Note]:
    if outcome.state == "pinned" or outcome.is_old_plan or outcome.causes:
        return []
    choice, count, asked = adviser.choice, adviser.plain.evaluations, f"{outcome.fidelity:g} dB"
    checked = f"From {counted(adviser.checked_pictures, 'checked picture')} of this kind"
    checked = checked if adviser.checked_pictures else "From other settings"
    if choice:
        kept = f"nine in ten should keep {choice.tenth_percentile - outcome.shared:.0f} dB"
        text = f"Later pictures will take {choice.evaluations} of {count}. {checked}, {kept}"
        notes = [Note(f"{text}; you asked for {asked}.")]
    elif not adviser.estimates:
        notes = [Note("These steps are too few to skip any.")]
    elif adviser.can_gain() or not adviser.checked_pictures:
        notes = [Note(f"It is not yet sure of a way that keeps {asked}.")]
    else:
        best = max(
            (p["tenth_percentile"] for p in curve_of(adviser.scored, count, outcome.shared)),
            default=0,
        )
        remedy = f" Lower fidelity to {math.floor(best)} to go faster."
        remedy *= 15 <= best < outcome.fidelity
        notes = [Note(f"{checked}, nothing faster keeps {asked}, so it samples plainly.{remedy}")]
    if outcome.samplers > 1:
        notes.append(Note(f"It leaves room for the errors of {outcome.samplers} samplers in all."))
    if ratio := adviser.less_work():
        work = f"{ratio:.1f}x less work" if ratio >= 1 else f"{1 / ratio - 1:.0%} more work"
        notes.append(Note(f"So far, checks included, it has done {work} than plain sampling."))
    return notes
