"""A profile: what was learned under each set of conditions, and which of that fits a run."""

import math
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import Annotated

import numpy as np
from pydantic import Field, FiniteFloat, NonNegativeInt

from .statistics import PathStatistics

LARGEST_GUIDANCE_RATIO = 1.6
LARGEST_COUNT_RATIO = 1.35  # It compares the numbers of evaluations.
# FLUX's shift moves the middle of its schedule by 0.13 in t between 256 and 1024 px.
LARGEST_TIME_SHIFT, LARGEST_END_SHIFT = 0.2, 0.03

Statistic = Annotated[FiniteFloat, Field(gt=-1e30, lt=1e30)]  # Its square is finite too.
Count = Annotated[int, Field(gt=0, le=2**53)]  # A larger one overflows numpy's numbers.


@dataclass(frozen=True)
class Conditions:
    """What a sampler run is like, apart from its prompt, seed and size."""

    model: str
    parameters: NonNegativeInt
    file: str  # It is empty where the loader does not tell.
    sampler: str
    times: Annotated[
        tuple[Statistic, ...], Field(min_length=1, max_length=1200)
    ]  # Each evaluation has a t.
    end_time: Statistic
    restarts: tuple[NonNegativeInt, ...]
    cfg: Statistic | None
    guidance: Statistic | None  # This is FLUX's own input.
    bands: Count
    parts: Count
    steps: Count | None = field(default=None, compare=False)  # Older files do not tell.

    def misfit(self, run: "Conditions") -> tuple[int, str] | None:
        """Returns how many checks `run` passes before one fails, and that one in words."""
        files = {self.file, run.file} - {""}
        checks = [
            (
                (self.model, self.parameters, self.bands) == (run.model, run.parameters, run.bands),
                f"on another model ({self.file or self.model})",
            ),
            (len(files) < 2, f"on {self.file}, and this is {run.file}"),
            (
                (self.sampler, self.parts) == (run.sampler, run.parts),
                f"with {self.sampler}, and this is {run.sampler}",
            ),
            (self._is_near(run), self._other_schedule(run)),
            (self.restarts == run.restarts, "with other ranges for its prompts or ControlNets"),
            (
                is_alike(self.cfg, run.cfg) and (self.cfg == 1) == (run.cfg == 1),
                f"at cfg {self.cfg}, and this is {run.cfg}",
            ),
            (
                is_alike(self.guidance, run.guidance),
                f"at guidance {self.guidance}, and this is {run.guidance}",
            ),
        ]
        return next(((n, why) for n, (fits, why) in enumerate(checks) if not fits), None)

    def has_times_of(self, run: "Conditions") -> bool:
        return len(self.times) == len(run.times) and np.allclose(self.times, run.times, 0, 1e-5)

    def _other_schedule(self, run: "Conditions") -> str:
        if abs(self.times[0] - run.times[0]) > LARGEST_END_SHIFT:
            return "with another denoise or start_at_step"
        if abs(self.end_time - run.end_time) > LARGEST_END_SHIFT:
            return "with another end_at_step"
        if len(self.times) == len(run.times) or not run.steps:
            return "with another scheduler or shift"
        steps = self.steps or round(len(self.times) * run.steps / len(run.times))
        return f"at {steps} steps, and this is {run.steps}"

    def _is_near(self, run: "Conditions") -> bool:
        ends = np.abs([self.times[0] - run.times[0], self.end_time - run.end_time])
        if ends.max() > LARGEST_END_SHIFT:
            return False
        if self.has_times_of(run):
            return True
        # Velocities are interpolated in time, which needs one for each time and no jump.
        if self.restarts or any(
            len(c.times) < 3 or np.diff(c.times).max() >= 0 for c in (self, run)
        ):
            return False
        counts, places = (len(self.times), len(run.times)), np.linspace(0, 1, 33)
        own, other = (
            np.interp(places, np.linspace(0, 1, len(c.times) + 1), [*c.times, c.end_time])
            for c in (self, run)
        )
        is_as_long = max(counts) <= LARGEST_COUNT_RATIO * min(counts)
        return is_as_long and bool(np.abs(own - other).max() <= LARGEST_TIME_SHIFT)


def is_alike(one: float | None, other: float | None, ratio: float = LARGEST_GUIDANCE_RATIO) -> bool:
    if one is None or other is None or one == other:
        return one == other
    return max(one, other) <= ratio * min(one, other)


@dataclass(frozen=True)
class Trial:
    """A fast run while learning."""

    evaluations: Count
    pictures: Count
    psnr: Statistic | None  # It is the latent's, and None if these pictures had been learned from.
    default_psnr: Statistic | None = None  # The default policy kept this, with the same budget.
    decibels: tuple[Statistic, ...] = ()  # Each picture had this PSNR on Measure Fidelity's scale.


@dataclass(frozen=True, eq=False)
class Entry:
    conditions: Conditions
    statistics: PathStatistics
    changes: tuple[int, ...]  # At these evaluations, cfg, the conditioning or a patch changed.
    runs: tuple[str, ...]  # Each run leaves a hash, so that none counts twice.
    trials: tuple[Trial, ...]

    def __add__(self, later: "Entry") -> "Entry":
        return replace(
            later,
            statistics=self.statistics + later.statistics,
            runs=self.runs + later.runs,
            trials=self.trials + later.trials,
        )

    def under(self, run: Conditions) -> "Entry":
        """Returns the entry as it would be under a nearby schedule."""
        own, statistics = self.conditions, self.statistics
        if not own.has_times_of(run):
            statistics = statistics.at_times(np.array(own.times), np.array(run.times))
        trials = self.trials if len(own.times) == len(run.times) else ()
        return replace(self, conditions=run, statistics=statistics, trials=trials)

    def with_roughness_of(self, other: "Entry | None") -> "Entry":
        roughness = other.statistics.roughness if other else None
        return replace(self, statistics=replace(self.statistics, roughness=roughness))


class DoesNotFit(Exception):
    """A profile cannot serve a run. The message says why."""


@dataclass(frozen=True, eq=False)
class Profile:
    entries: tuple[Entry, ...] = ()

    def with_entry(self, new: Entry) -> "Profile":
        def is_like(entry: Entry) -> bool:
            return (entry.conditions, entry.changes) == (new.conditions, new.changes)

        merged = reduce(add, [*filter(is_like, self.entries), new])
        return Profile((*(entry for entry in self.entries if not is_like(entry)), merged))

    def for_run(self, run: Conditions, changes: tuple[int, ...] | None = None) -> Entry:
        """Returns all that fits the run, as one entry under the run's own schedule.

        Before a run its `changes` are not known, so those learned last are expected.
        """
        misfits = [entry.conditions.misfit(run) for entry in self.entries]
        fitting = [
            entry
            for entry, misfit in zip(self.entries, misfits, strict=True)
            if misfit is None and (entry.conditions.has_times_of(run) or not entry.changes)
        ]
        changes = fitting[-1].changes if fitting and changes is None else changes
        if fitting := [entry for entry in fitting if entry.changes == changes]:
            return reduce(add, (entry.under(run) for entry in fitting))
        if not self.entries:
            raise DoesNotFit("it has learned nothing yet")
        other_changes = (math.inf, "on a run whose cfg or patches changed at other steps")
        raise DoesNotFit(f"it was learned {max(m or other_changes for m in misfits)[1]}")
