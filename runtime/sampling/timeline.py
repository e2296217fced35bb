"""The records of one sampling run, and how they group into steps."""

import statistics
from dataclasses import dataclass, field, replace
from itertools import pairwise

import torch

from ...cache_backends.decision import Decision, Reason
from ..devices import Clock
from ..reporting.records import CallRecord, LiveStepReport, StepReport, communication_share
from .schedule import Schedule


@dataclass
class EvaluationRecord:
    """One guided prediction: a model call for each batch of conditioning."""

    mark: object  # The clock made it at the evaluation's start.
    sigma: torch.Tensor  # It is read when the run is over, since reading waits for the device.
    calls: list[CallRecord] = field(default_factory=list)
    decision: Decision | None = None  # It is set where a method decided on it as a whole.
    own_sigma: float | None = None  # A method may run the model at another sigma than `sigma`.

    def decide(self, decision: Decision) -> None:
        self.decision = decision
        self.calls = [replace(call, decision=decision) for call in self.calls]


class Timeline:
    def __init__(self, schedule: Schedule, clock: Clock) -> None:
        self.schedule = schedule
        self.clock = clock
        self.evaluations: list[EvaluationRecord] = []
        self.callbacks = self.peak_memory = 0
        self._step_starts: list[int] = []
        self._start = clock.mark()
        self._end: object = None

    def begin_evaluation(self, sigma: torch.Tensor) -> EvaluationRecord:
        self.clock.note_memory()
        self.evaluations.append(EvaluationRecord(self.clock.mark(), sigma.flatten()[0].clone()))
        return self.evaluations[-1]

    def called_back(self) -> None:
        # A sampler calls back after a step's first evaluation, not at the step's end.
        self._step_starts.append(len(self.evaluations) - 1 if self.callbacks else 0)
        self.callbacks += 1

    def finish(self) -> None:
        self._end = self.clock.mark()
        self.clock.wait()
        self.clock.note_memory()
        self.peak_memory = self.clock.peak_memory()

    def calls(self) -> list[CallRecord]:
        return [call for evaluation in self.evaluations for call in evaluation.calls]

    def real_evaluations(self) -> int:
        return sum(any(not c.decision.reuse for c in each.calls) for each in self.evaluations)

    def work_ratio(self) -> float:
        """Returns how many times less it computed than a plain run does."""
        done = [
            (call.blocks_run or 0) / call.blocks_total
            if call.blocks_total
            else not call.decision.reuse
            for call in self.calls()
        ]
        return len(done) / max(sum(done), 1e-9) if done else 1.0

    def is_plain(self) -> bool:
        """Says whether every evaluation was computed, at its own sigma and in its turn."""
        return all(
            each.calls
            and each.own_sigma is None
            and not any(
                c.decision.reuse or c.decision.reason is Reason.COMPUTED_LATE for c in each.calls
            )
            for each in self.evaluations
        )

    def communication_share(self) -> float:
        """Leaves out the first evaluation, in which the workers warm up, unless it is alone."""
        first, count = int(self._computed_ms() is not None), len(self.evaluations)
        calls = [call for each in self.evaluations[first:] for call in each.calls]
        return communication_share(calls, self._milliseconds(first, count)) or 0.0

    def total_ms(self) -> float:
        return self.clock.milliseconds(self._start, self._end)

    def sampling_ms(self) -> float:
        """Returns the time without the warm-up, in which weights may still be loading."""
        return self.total_ms() - (self.warmup_ms() or 0)

    @property
    def unit(self) -> str:
        bounds = [*self._step_starts, len(self.evaluations)]
        regular = self.callbacks == self.schedule.steps and all(a < b for a, b in pairwise(bounds))
        return "step" if regular and self.schedule.calls_back_each_step else "evaluation"

    def steps(self) -> list[StepReport]:
        count = len(self.evaluations)
        starts = self._step_starts if self.unit == "step" else range(count)
        return [
            {"sigma": float(self.evaluations[first].sigma), **self._step(index, first, stop)}
            for index, (first, stop) in enumerate(pairwise([*starts, count]))
        ]

    def steps_since(self, done: int) -> list[LiveStepReport]:
        """Returns the steps after the first `done` that the device has finished, with no wait."""
        starts = self._step_starts
        if not self.schedule.calls_back_each_step:
            starts = list(range(len(self.evaluations)))
        return [
            self._step(index, first, stop)
            for index, (first, stop) in enumerate(pairwise(starts[done:]), done)
            if 0 <= first < stop and self.clock.reached(self.evaluations[stop].mark)
        ]

    def _step(self, index: int, first: int, stop: int) -> LiveStepReport:
        calls = [call for evaluation in self.evaluations[first:stop] for call in evaluation.calls]
        reused = sum(call.decision.reuse for call in calls)
        milliseconds = self._milliseconds(first, stop)
        return {
            "index": index,
            "ms": round(milliseconds, 3),
            "communication_share": communication_share(calls, milliseconds),
            "state": "computed" if not reused else "reused" if reused == len(calls) else "partial",
            "calls": [call.report() for call in calls],
        }

    def _milliseconds(self, first: int, stop: int) -> float:
        end = self.evaluations[stop].mark if stop < len(self.evaluations) else self._end
        return self.clock.milliseconds(self.evaluations[first].mark, end)

    def _computed_ms(self) -> float | None:
        """Returns what an evaluation costs with nothing reused, leaving out the first one."""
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
        return 1 + saved / self.sampling_ms()
