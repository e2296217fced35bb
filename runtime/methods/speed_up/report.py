"""What Speed Up says after a run, in words and as fields. docs/report-format.md lists them."""

import math
from dataclasses import asdict, dataclass, field

import torch

from ....cache_backends.deciding.choosing import near
from ....cache_backends.deciding.records import Score
from ....cache_backends.deciding.rules import Adviser, Rules
from ...blocks.memory import MemoryPlan
from ...reporting.records import Note, method_report
from ...sampling.timeline import Timeline
from ..cache import CacheReport, not_finite
from ..checks.check import Check
from ..checks.curve import CurvePoint, speed_up_curve

DRAFT = Rules.draft_db
LEAST_USEFUL = 15  # No message advises a lower fidelity than this.
# They rest on what others report of FLUX, Wan and H3. A test holds docs/speed-up.md to them.
MEANINGS = {
    35: "closer than most real models repeat themselves, so little can be skipped",
    28: "about the change that another exact attention kernel makes",
    25: "about the change that int8 weights make",
    20: f"about the change that fp8 weights make. Up to {DRAFT:g} it is a draft, and may blur",
}


@dataclass
class Outcome:
    fidelity: float
    samplers: int  # This many share what the final picture may lose.
    replaced: str | None
    memory: MemoryPlan | None
    steps: int = 0
    state: str = "settled"  # Or it is "learning", "carried" or "pinned".
    used: str = "plain"
    is_repeat: bool = False
    plan_fits: bool | None = None
    failure: str = ""  # It says why the delivered run's forecasts cannot be trusted.
    estimate: float | None = None  # It is the delivered picture's likely PSNR.
    is_measured: bool = False  # Measure Fidelity has compared it with the plain picture.
    was_sampled_again: bool = False
    trial: Score | None = None
    extra_evaluations: int = 0
    causes: list[str] = field(default_factory=list)  # They say why it could learn nothing.
    faults: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def add(self, check: Check, scores: list[Score], likely: float | None) -> None:
        best = check.best
        self.used, self.failure, self.notes = best.recipe.kind, best.failure, check.notes
        self.extra_evaluations = check.spent - best.evaluations
        self.was_sampled_again = best is not check.first
        self.trial = next((s for s in scores if s.evaluations != best.evaluations), None)
        own = [min(each.decibels) for each in scores if each is not self.trial]
        self.is_measured, likely = bool(own), own[0] if own else likely
        self.estimate = None if likely is None else round(likely - self.shared, 1)
        if self.extra_evaluations:
            self.state = "learning"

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
    checks_next: bool
    check: dict[str, float] | None
    less_work_so_far: float | None
    cannot_learn: str | None
    plan_fits: bool | None
    plan: str | None
    carried_plan: str | None


def speed_up_report(
    outcome: Outcome, adviser: Adviser | None, timeline: Timeline, latent: torch.Tensor
) -> SpeedUpReport:
    real, count = timeline.real_evaluations(), len(timeline.evaluations)
    if not latent.isfinite().all():
        notes = [not_finite(count - real, count)]
    elif adviser is None:
        notes = [Note(f"nothing was skipped, because {outcome.causes[0]}.", is_warning=True)]
    else:
        notes = [_work(outcome, real, count), *_closeness(outcome, real < count)]
        notes += [*_prospects(outcome, adviser), *outcome.notes]
    notes += [Note(fault, is_warning=True) for fault in outcome.faults]
    if outcome.replaced:
        notes.append(Note(f"It replaced the {outcome.replaced} that an earlier node put on."))
    later, trial = adviser.choice.evaluations if adviser else count, outcome.trial
    checks_next = bool(adviser and adviser.advice().trial) and outcome.state != "pinned"
    scores = near(adviser.settings, adviser.known) if adviser else []
    return {
        "name": "Speed Up",
        "settings": {"fidelity": outcome.fidelity},
        "polynomial": None,
        "signal": None,
        "memory": asdict(outcome.memory) if outcome.memory else None,
        "state": outcome.state if adviser else "off",
        "used": outcome.used,
        "evaluations": real,
        "plain_evaluations": count,
        "extra_evaluations": outcome.extra_evaluations,
        "later_evaluations": later,
        "estimate": outcome.estimate,
        "expected": speed_up_curve(adviser) if adviser else [],
        "checked_pictures": len({each.picture for each in scores}),
        "can_gain": later < count or checks_next,
        "checks_next": checks_next,
        "check": {"evaluations": trial.evaluations, "psnr": min(trial.decibels)} if trial else None,
        "less_work_so_far": adviser.account.less_work() if adviser else None,
        "cannot_learn": next(iter(outcome.causes), None),
        "plan_fits": outcome.plan_fits,
        "plan": None,
        "carried_plan": None,
        **method_report("Speed Up:", *notes),
    }


def _work(outcome: Outcome, real: int, count: int) -> Note:
    """A sampler such as heun runs the model twice in a step."""
    whole, extra = f"{count} steps", outcome.extra_evaluations
    if count != outcome.steps:
        whole = f"{count} model runs in your {outcome.steps} steps"
    text = f"computed {real} of {whole}" if real < count else f"computed all {whole}"
    if outcome.was_sampled_again:
        text += f" for your picture, since a try with {extra} was not close enough"
    elif extra:
        text += f", plus {extra} on a separate picture to check whether fewer would do"
    if real + extra != count and not outcome.causes:  # Another cache may have saved the work.
        text += f". That is {_against_plain(count / max(real + extra, 1))}"
    return Note(f"{text}.")


def _against_plain(ratio: float) -> str:
    if ratio >= 1.05:
        return f"{ratio:.1f}x less work than without Speed Up"
    if ratio <= 0.97:
        return f"{1 / ratio - 1:.0%} more work than without Speed Up"
    return "about as much work as without Speed Up"


def _closeness(outcome: Outcome, has_skipped: bool) -> list[Note]:
    notes, estimate, asked = [], outcome.estimate, f"{outcome.fidelity:g}"
    if outcome.is_repeat:
        notes.append(Note("This repeats an earlier picture."))
    if not has_skipped or outcome.is_measured:  # Measure Fidelity says how close it is.
        return notes
    if outcome.failure or (estimate is not None and estimate < outcome.fidelity):
        cause = outcome.failure or f"it has about {estimate:.0f} dB"
        text = f"this picture is probably under your fidelity of {asked}, since {cause}."
        notes.append(Note(f"{text} Look at it, or sample it plainly.", is_warning=True))
    elif estimate is not None:
        notes.append(Note(f"This picture's fidelity is probably about {estimate:.0f} dB."))
        notes.append(Note(f"You asked for {asked}, and higher is closer."))
    return notes


def _prospects(outcome: Outcome, adviser: Adviser) -> list[Note]:
    if outcome.causes:
        return [Note(f"it learned nothing, because {outcome.causes[0]}.", is_warning=True)]
    if outcome.state == "pinned":
        return []
    notes, asked = [], f"a fidelity of {outcome.fidelity:g}"
    if not adviser.estimates:
        notes.append(Note("These steps are too few to skip any."))
    elif adviser.choice == adviser.plain and not adviser.advice().trial:
        best = max((point["tenth_percentile"] for point in speed_up_curve(adviser)), default=0)
        text = f"It knows no faster way that keeps {asked} with these settings."
        text += " It will check now and then."
        if LEAST_USEFUL <= best < outcome.fidelity:
            text += f" Lower fidelity to {math.floor(best)} to go faster."
        notes.append(Note(text))
    if ratio := adviser.account.less_work():
        notes.append(Note(f"All pictures on this model, checks included: {_against_plain(ratio)}."))
    return notes
