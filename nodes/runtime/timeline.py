"""The records of one sampling run, and how they group into steps."""

import math
import statistics
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch

from ...cache_backends.decision import Decision
from .clock import HostClock
from .schedule import Schedule


@dataclass(frozen=True)
class Call:
    """One call of the model. Block counts are None where the blocks cannot be seen."""

    stream: int | None
    conditioning: str
    decision: Decision
    blocks_run: int | None = None
    blocks_total: int | None = None
    communication_ms: float | None = None  # under sequence parallelism

    def spared(self, decision: Decision) -> "Call":
        """This call, as it counts when a whole evaluation is answered without the model."""
        return replace(
            self,
            decision=decision,
            blocks_run=self.blocks_total and 0,
            communication_ms=self.communication_ms and 0.0,
        )

    def as_dict(self) -> dict[str, Any]:
        point = self.decision.calibration_point
        return {
            "stream": self.stream,
            "conditioning": self.conditioning,
            "reused": self.decision.reuse,
            "reason": self.decision.reason.value,
            "distance": _finite(self.decision.distance),
            "threshold": self.decision.threshold,
            "calibration_point": point if point and _finite(sum(point)) is not None else None,
            "blocks_run": self.blocks_run,
            "blocks_total": self.blocks_total,
        }


def _finite(value: float | None) -> float | None:
    """JSON has no NaN, and a browser rejects a whole message that holds one."""
    return value if value is not None and math.isfinite(value) else None


def communication_share(calls: list[Call], milliseconds: float) -> float | None:
    spent = [call.communication_ms for call in calls if call.communication_ms is not None]
    return round(min(1.0, sum(spent) / milliseconds), 4) if spent else None


@dataclass
class Evaluation:
    """One guided prediction: a model call for each batch of conditioning."""

    mark: Any
    sigma: torch.Tensor  # read when the run is over, since reading waits for the device
    calls: list[Call] = field(default_factory=list)

    def decide(self, decision: Decision) -> None:
        self.calls = [replace(call, decision=decision) for call in self.calls]


class Timeline:
    def __init__(self, schedule: Schedule, clock: HostClock) -> None:
        self.schedule = schedule
        self.clock = clock
        self.evaluations: list[Evaluation] = []
        self.callbacks = 0
        self._step_starts: list[int] = []
        self._start = clock.mark()
        self._end: Any = None

    def begin_evaluation(self, sigma: torch.Tensor) -> Evaluation:
        self.clock.note_memory()
        self.evaluations.append(Evaluation(self.clock.mark(), sigma.flatten()[0].clone()))
        return self.evaluations[-1]

    def called_back(self) -> None:
        # A sampler calls back after a step's first evaluation, not at the step's end.
        self._step_starts.append(len(self.evaluations) - 1 if self.callbacks else 0)
        self.callbacks += 1

    def finish(self) -> None:
        self._end = self.clock.mark()
        self.clock.wait()
        self.clock.note_memory()

    def calls(self) -> list[Call]:
        return [call for evaluation in self.evaluations for call in evaluation.calls]

    def total_ms(self) -> float:
        return self.clock.milliseconds(self._start, self._end)

    @property
    def unit(self) -> str:
        bounds = [*self._step_starts, len(self.evaluations)]
        regular = self.callbacks == self.schedule.steps and all(a < b for a, b in pairwise(bounds))
        return "step" if regular and self.schedule.calls_back_each_step else "evaluation"

    def steps(self) -> list[dict[str, Any]]:
        count = len(self.evaluations)
        starts = self._step_starts if self.unit == "step" else range(count)
        return [
            {"sigma": float(self.evaluations[first].sigma), **self._step(index, first, stop)}
            for index, (first, stop) in enumerate(pairwise([*starts, count]))
        ]

    def steps_since(self, done: int) -> list[dict[str, Any]]:
        """The steps after the first `done` that the device has finished, without waiting for it."""
        starts = self._step_starts
        if not self.schedule.calls_back_each_step:
            starts = list(range(len(self.evaluations)))
        return [
            self._step(index, first, stop)
            for index, (first, stop) in enumerate(pairwise(starts[done:]), done)
            if 0 <= first < stop and self.clock.reached(self.evaluations[stop].mark)
        ]

    def _step(self, index: int, first: int, stop: int) -> dict[str, Any]:
        calls = [call for evaluation in self.evaluations[first:stop] for call in evaluation.calls]
        reused = sum(call.decision.reuse for call in calls)
        milliseconds = self._milliseconds(first, stop)
        return {
            "index": index,
            "ms": round(milliseconds, 3),
            "communication_share": communication_share(calls, milliseconds),
            "state": "computed" if not reused else "reused" if reused == len(calls) else "partial",
            "calls": [call.as_dict() for call in calls],
        }

    def _milliseconds(self, first: int, stop: int) -> float:
        end = self.evaluations[stop].mark if stop < len(self.evaluations) else self._end
        return self.clock.milliseconds(self.evaluations[first].mark, end)

    def _computed_ms(self) -> float | None:
        """What an evaluation costs with nothing reused, leaving out the first one's warm-up."""
        times = [
            self._milliseconds(i, i + 1)
            for i, evaluation in enumerate(self.evaluations)
            if i and evaluation.calls and not any(call.decision.reuse for call in evaluation.calls)
        ]
        return statistics.median(times) if times else None

    def warmup_ms(self) -> float | None:
        typical = self._computed_ms()
        return None if typical is None else max(0.0, self._milliseconds(0, 1) - typical)

    def estimated_speedup(self) -> float | None:
        typical = self._computed_ms()
        if typical is None:
            return None
        saved = sum(
            typical - self._milliseconds(i, i + 1)
            for i, evaluation in enumerate(self.evaluations)
            if any(call.decision.reuse for call in evaluation.calls)
        )
        return 1 + saved / self.total_ms()
