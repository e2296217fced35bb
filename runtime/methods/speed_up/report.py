"""What Speed Up says after a run, in words and as fields. docs/report-format.md lists them."""

import math
from dataclasses import asdict, dataclass, field
from typing import TypedDict

import torch

from ....cache_backends.decision import Reason
from ....cache_backends.speed_up import choosing
from ....cache_backends.speed_up.choosing import Chooser, with_rounding, without_rounding
from ...blocks.memory import MemoryPlan
from ...reporting.formats import PlanStage
from ...reporting.records import Note, method_report
from ...sampling.timeline import Timeline
from ..cache import CacheReport, not_finite

MOST_POINTS, LEAST_SHOWN = 7, 12.0  # A plan that keeps fewer dB than that is of no use.
KINDS = {"profile": "a learned profile", "default": "the default policy", "shorter": "fewer steps"}
MEANINGS = (
    (50, "the same to the eye, even when flipping between the two"),
    (40, "hard to tell apart, even side by side"),
    (30, "the same picture, with small differences in fine detail"),
    (22, "the same composition, with other details"),
    (0, "a draft of the same idea"),
)


@dataclass
class Outcome:
    fidelity: float
    samplers: int  # This many share what the final picture may lose.
    replaced: str | None
    memory: MemoryPlan | None
    source: str = "settled"  # Or it is "learning", "carried" or "pinned".
    cannot: str = ""  # It says why no plan can serve this sampler.
    faults: list[str] = field(default_factory=list)
    not_learned: list[str] = field(default_factory=list)
    extra_evaluations: int = 0
    difficulty: float | None = None
    fallback_cause: str = ""
    plan: str | None = None

    @property
    def target(self) -> float:
        """It is what this sampler must keep, on the scale of the scores."""
        return round(without_rounding(self.fidelity) + 10 * math.log10(self.samplers), 2)


class CurvePoint(TypedDict):
    speedup: float
    evaluations: int
    psnr: float
    tenth_percentile: float


class SpeedUpReport(CacheReport):
    state: str
    used: str
    evaluations: int
    plain_evaluations: int
    extra_evaluations: int
    estimate: float | None
    expected: list[CurvePoint]
    plan: str | None


def meaning_of(fidelity: float) -> str:
    return next(words for least, words in MEANINGS if fidelity >= least)


def curve_of(stage: PlanStage, chooser: Chooser) -> list[CurvePoint]:
    """Returns a few points, from the plain run's side to the fastest."""
    shared, points, best = stage.target - without_rounding(stage.fidelity), [], LEAST_SHOWN
    for choice in chooser.curve():
        if choice.tenth_percentile >= best + 1:
            points.append(choice)
            best = choice.tenth_percentile
    return [
        {
            "speedup": round(stage.lesson.evaluations / choice.evaluations, 2),
            "evaluations": choice.evaluations,
            "psnr": round(with_rounding(choice.mean - shared), 1),
            "tenth_percentile": round(with_rounding(choice.tenth_percentile - shared), 1),
        }
        for choice in points[:: math.ceil(len(points) / MOST_POINTS) or 1][::-1]
    ]


def speed_up_report(
    outcome: Outcome,
    stage: PlanStage | None,
    chooser: Chooser | None,
    timeline: Timeline,
    latent: torch.Tensor,
) -> SpeedUpReport:
    real, count = timeline.real_evaluations(), len(timeline.evaluations)
    estimate = _estimate(outcome, stage, chooser, real) if stage and chooser else None
    if not latent.isfinite().all():
        notes = [not_finite(count - real, count)]
    elif stage is None or chooser is None:
        notes = [Note(f"it gave the plain picture, because {outcome.cannot}.", is_warning=True)]
    elif outcome.source == "learning":
        notes = _learning_notes(outcome, stage, chooser)
    else:
        notes = _sampling_notes(outcome, stage, chooser, estimate, timeline)
    notes += [Note(f"{fault}.", is_warning=True) for fault in outcome.faults]
    if outcome.replaced:
        notes.append(Note(f"It replaced the {outcome.replaced} that an earlier node put on."))
    return {
        "name": "Speed Up",
        "settings": {"fidelity": outcome.fidelity},
        "polynomial": None,
        "signal": None,
        "memory": asdict(outcome.memory) if outcome.memory else None,
        "state": outcome.source if stage else "off",
        "used": stage.kind if stage else "plain",
        "evaluations": real,
        "plain_evaluations": count,
        "extra_evaluations": outcome.extra_evaluations,
        "estimate": estimate,
        "expected": curve_of(stage, chooser) if stage and chooser else [],
        "plan": outcome.plan,
        **method_report("Speed Up:", *notes),
    }


def _estimate(outcome: Outcome, stage: PlanStage, chooser: Chooser, real: int) -> float | None:
    """Returns this picture's likely PSNR, or None where it is the plain one or nothing is known."""
    if stage.kind == "plain" or outcome.fallback_cause:
        return None
    spent = real if stage.kind == "profile" else stage.evaluations
    if (choice := chooser.expected(stage.kind, spent)) is None:
        return None
    excess = 0 if outcome.difficulty is None else chooser.excess(outcome.difficulty)
    shared = 10 * math.log10(outcome.samplers)
    return round(with_rounding(choice.mean - choosing.DIFFICULTY_SLOPE * excess - shared), 1)


def _learning_notes(outcome: Outcome, stage: PlanStage, chooser: Chooser) -> list[Note]:
    if outcome.not_learned:
        text = f"it gave the plain picture and learned nothing, because {outcome.not_learned[0]}."
        return [Note(text, is_warning=True)]
    done, left = stage.lesson.queues_done, stage.lesson.queues_left
    choice = chooser.cheapest(outcome.target)
    ahead = f"Later pictures will take {choice.evaluations} of {stage.lesson.evaluations}."
    return [
        Note(f"learning, {done} of about {done + left}. This is the plain picture."),
        Note(f"Trying fast runs of it took {outcome.extra_evaluations} more evaluations."),
        Note("Queue another seed or prompt." if left else ahead),
    ]


def _sampling_notes(
    outcome: Outcome, stage: PlanStage, chooser: Chooser, estimate: float | None, timeline: Timeline
) -> list[Note]:
    asked = f"You asked for at least {outcome.fidelity:g} dB: {meaning_of(outcome.fidelity)}."
    if stage.kind == "plain" and stage.run:
        return [Note("it gave the plain picture, as it did while learning. Change the seed.")]
    if stage.kind == "plain":
        best = max((point["tenth_percentile"] for point in curve_of(stage, chooser)), default=0)
        remedy = f"Lower fidelity to {math.floor(best)} to go faster"
        remedy = remedy if best >= 15 else "These steps are too few to skip any"
        cause = f"nothing faster keeps {outcome.fidelity:g} dB"
        return [Note(f"it has settled on the plain run, since {cause}. {remedy}.")]
    real, count = timeline.real_evaluations(), len(timeline.evaluations)
    work = f"{real} of {count} evaluations, {count / max(real, 1):.1f}x less work"
    notes = [Note(f"ran {work}, by {KINDS[stage.kind]}.")]
    reasons = {each.decision.reason for each in timeline.evaluations if each.decision}
    excess = 0 if outcome.difficulty is None else chooser.excess(outcome.difficulty)
    if (
        outcome.fallback_cause
        or excess > choosing.STRANGE
        or reasons & {Reason.FORECAST_MISSED, Reason.FALLBACK}
    ):
        cause = outcome.fallback_cause or "its forecasts missed by far more than in learning"
        remedy = "Check it with Measure Fidelity, or press Forget"
        notes.append(Note(f"this is unlike anything learned: {cause}. {remedy}.", True))
    if estimate is not None:
        is_under = estimate < outcome.fidelity
        remedy = " That is probably under your fidelity: raise it, or bypass this node." * is_under
        notes.append(Note(f"This picture should have about {estimate:.0f} dB.{remedy}", is_under))
    if outcome.samplers > 1:
        notes.append(Note(f"It leaves room for the errors of {outcome.samplers} samplers in all."))
    return [*notes, Note(asked)]
