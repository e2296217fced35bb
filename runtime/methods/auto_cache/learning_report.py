"""What Learn Auto Cache Profile says after a run."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import TypedDict

from ....cache_backends.profiles.profile import Entry
from ....cache_backends.profiles.trials import latest_decibels, margin_of
from ...reporting.records import MethodReport, Note, method_report

ENOUGH_PICTURES, WORTHWHILE_DB = 4, 0.3


@dataclass
class Progress:
    entry: Entry | None = None  # all that the profile knows about runs like this one
    causes: list[str] = field(default_factory=list)  # They say why this run added nothing.
    extra_evaluations: int = 0
    improvement_db: float | None = None


class ExpectedFidelity(TypedDict):
    speedup: float
    evaluations: int
    psnr: float
    tenth_percentile: float
    pictures: int


class LearningReport(MethodReport):
    name: str
    learned: bool
    pictures: int
    extra_evaluations: int
    expected: list[ExpectedFidelity]
    improvement_db: float | None
    more_runs_help: bool


def learning_report(name: str, progress: Progress, turned_cache_off: bool) -> LearningReport:
    entry, gain = progress.entry, progress.improvement_db
    pictures = entry.statistics.pictures if entry else 0
    expected = _expected(entry) if entry else []
    more_runs_help = pictures < ENOUGH_PICTURES or gain is None or gain >= WORTHWHILE_DB
    if progress.causes:
        notes = [Note(f"it learned nothing from this run, because {progress.causes[0]}.", True)]
    else:
        notes = [
            Note(f"it has learned from {_pictures(pictures)} of this kind."),
            Note(
                f"Trying fast runs of this one took {progress.extra_evaluations} more evaluations."
            ),
        ]
    if expected:
        figures = ", ".join(
            f"{e['tenth_percentile']:.0f} dB at {e['speedup']:.1f}x" for e in expected
        )
        notes.append(Note(f"Nine pictures in ten should keep {figures}."))
        notes.append(Note("That is from pictures that it had not learned from."))
    if not progress.causes:
        notes.append(Note(_advice(more_runs_help, gain)))
    if turned_cache_off:
        notes.append(Note("The cache on this model is off while it learns."))
    return {
        "name": name,
        "learned": not progress.causes,
        "pictures": pictures,
        "extra_evaluations": progress.extra_evaluations,
        "expected": expected,
        "improvement_db": None if gain is None else round(gain, 2),
        "more_runs_help": more_runs_help,
        **method_report(f"Profile {name!r}:", *notes),
    }


def _expected(entry: Entry) -> list[ExpectedFidelity]:
    return [
        {
            # Rounded down, so that this very speedup gives these evaluations.
            "speedup": len(entry.conditions.times) * 10 // budget / 10,
            "evaluations": budget,
            "psnr": round(fmean(values), 2),
            "tenth_percentile": round(fmean(values) - margin_of(values), 2),
            "pictures": len(values),
        }
        for budget, values in latest_decibels(entry.trials).items()
    ]


def _advice(more_runs_help: bool, gain: float | None) -> str:
    if gain is None:
        return "Queue another seed to see what fidelity to expect."
    added = f"This run added about {gain:.1f} dB."
    if more_runs_help:
        return f"{added} More runs still help."
    return f"{added} More will add little: bypass this node, and give Apply Auto Cache the name."


def _pictures(count: int) -> str:
    return "1 picture" if count == 1 else f"{count} pictures"
