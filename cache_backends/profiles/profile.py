"""A profile's entry: what was learned under one set of conditions, and which runs that fits."""

from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
from pydantic import Field, FiniteFloat, NonNegativeInt

from .own_sigmas import is_falling
from .statistics import PathStatistics

# Within these, two runs are the same job. FLUX's shift moves the middle of its schedule by 0.13 in
# t between 256 and 1024 px.
SAME_CFG, SAME_GUIDANCE, SAME_ENDS, SAME_SHIFT = 1.25, 1.6, 0.03, 0.2
# Within these, an entry can be interpolated to another job.
NEAR_CFG, NEAR_COUNT = 2.0, (0.5, 1.4)
WITH_NOISE = " with noise"  # It ends a sampler's name, which its eta may leave the same.

Statistic = Annotated[FiniteFloat, Field(gt=-1e30, lt=1e30)]  # Its square is finite too.
Count = Annotated[int, Field(gt=0, le=2**53)]  # A larger one overflows numpy's numbers.


class DoesNotFit(Exception):
    """Nothing can be learned from a run, or no profile can serve it. The message says why."""


@dataclass(frozen=True)
class Conditions:
    """What a sampler run is like, apart from its prompt, seed and size."""

    model: str
    parameters: NonNegativeInt
    file: str  # It is empty where the loader does not tell.
    sampler: str
    times: Annotated[tuple[Statistic, ...], Field(min_length=1, max_length=1200)]  # By evaluation.
    end_time: Statistic
    restarts: tuple[NonNegativeInt, ...]
    cfg: Statistic | None
    guidance: Statistic | None  # This is FLUX's own input.
    bands: Count
    parts: Count
    steps: Count | None = field(default=None, compare=False)  # Older files do not tell.

    def differences(self, run: "Conditions", has_changes: bool = False) -> dict[str, bool]:
        """Maps each way in which `run` is another job, in words, to whether it bars a profile.

        Velocities are interpolated in time, which needs one for each time and no jump. So it
        matters whether cfg, the conditioning or a patch `has_changes` in mid-run.
        """
        is_stiff = not self.has_times_of(run) and (
            has_changes or not all(is_falling(np.array(c.times)) for c in (self, run))
        )
        is_stiff |= bool(self.restarts) and not self.has_times_of(run)
        (start, *_), (run_start, *_) = self.times, run.times
        later_start, earlier_end = start - run_start, run.end_time - self.end_time
        has_same_ends = max(abs(later_start), abs(earlier_end)) <= SAME_ENDS
        ratio = len(run.times) / len(self.times)
        steps = self.steps or round((run.steps or 0) / ratio)
        is_unguided = (self.cfg == 1, run.cfg == 1)
        rows = [
            (
                f"on another model ({self.file or self.model})",
                (self.model, self.parameters, self.bands) != (run.model, run.parameters, run.bands),
                True,
            ),
            (
                f"on {self.file}, and this is {run.file}",
                len({self.file, run.file} - {""}) > 1,
                True,
            ),
            (
                f"with {self.sampler}, and this is {run.sampler}",
                (self.sampler, self.parts) != (run.sampler, run.parts),
                self.parts != run.parts,
            ),
            (
                f"at {steps} steps, and this is {run.steps}",
                ratio != 1 and steps != run.steps,
                is_stiff or not NEAR_COUNT[0] <= ratio <= NEAR_COUNT[1],
            ),
            (
                f"from {start:.0%} noise, and this denoise or start_at_step gives {run_start:.0%}",
                abs(later_start) > SAME_ENDS,
                is_stiff or later_start < 0,
            ),
            (
                f"down to {self.end_time:.0%} noise, and this end_at_step gives {run.end_time:.0%}",
                abs(earlier_end) > SAME_ENDS,
                is_stiff or earlier_end < 0,
            ),
            (
                f"at {self.middle:.0%} noise halfway, and this scheduler or shift gives "
                f"{run.middle:.0%}",
                is_stiff or (has_same_ends and self._shift(run) > SAME_SHIFT),
                True,
            ),
            (
                "with other ranges for its prompts or ControlNets",
                self.restarts != run.restarts,
                True,
            ),
            (
                f"at cfg {self.cfg}, and this is {run.cfg}",
                not _is_alike(self.cfg, run.cfg, SAME_CFG) or len(set(is_unguided)) > 1,
                not _is_alike(self.cfg, run.cfg, NEAR_CFG),
            ),
            (
                f"at guidance {self.guidance}, and this is {run.guidance}",
                not _is_alike(self.guidance, run.guidance, SAME_GUIDANCE),
                True,
            ),
        ]
        return {words: bars for words, differs, bars in rows if differs}

    def has_times_of(self, run: "Conditions") -> bool:
        return len(self.times) == len(run.times) and np.allclose(self.times, run.times, 0, 1e-5)

    @property
    def middle(self) -> float:
        return float(self._at(np.array(0.5)))

    def _at(self, shares: np.ndarray) -> np.ndarray:
        places = np.linspace(0, 1, len(self.times) + 1)
        return np.interp(shares, places, [*self.times, self.end_time])

    def _shift(self, run: "Conditions") -> float:
        shares = np.linspace(0, 1, 33)
        return float(np.abs(self._at(shares) - run._at(shares)).max())


def _is_alike(one: float | None, other: float | None, ratio: float) -> bool:
    if one is None or other is None or one == other:
        return one == other
    return max(one, other) <= ratio * min(one, other)


@dataclass(frozen=True, eq=False)
class Entry:
    conditions: Conditions
    statistics: PathStatistics
    changes: tuple[int, ...]  # At these evaluations, cfg, the conditioning or a patch changed.
    runs: tuple[str, ...]  # Each run leaves a hash, so that none counts twice.

    def __add__(self, later: "Entry") -> "Entry":
        statistics = self.statistics + later.statistics
        return replace(later, statistics=statistics, runs=self.runs + later.runs)

    def under(self, run: Conditions) -> "Entry":
        """Returns the entry as it would be under another schedule."""
        own, statistics = np.array(self.conditions.times), self.statistics
        if own[0] - run.times[0] > SAME_ENDS:
            statistics = statistics.started_at(own, run.times[0])
        if not self.conditions.has_times_of(run):
            statistics = statistics.at_times(own, np.array(run.times))
        return replace(self, conditions=run, statistics=statistics)
