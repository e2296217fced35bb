"""What a sampling run records. The log line, the chart, the report and the harness read these.

The dictionaries are the report's JSON, which docs/report-format.md describes.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, TypedDict

from ...cache_backends.decision import Decision


@dataclass(frozen=True)
class Note:
    """A sentence of a log line."""

    text: str
    is_warning: bool = False

    def __str__(self) -> str:
        return f"Warning: {self.text}" if self.is_warning else self.text


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


class MethodReport(TypedDict):
    """What a speed-up did. Each adds fields of its own."""

    message: str
    warning: bool
    warnings: list[str]


def method_report(title: str, *notes: Note) -> MethodReport:
    message = " ".join([title, *map(str, notes)])
    warnings = [note.text for note in notes if note.is_warning]
    return {"message": message, "warning": bool(warnings), "warnings": warnings}


@dataclass(frozen=True)
class WorkerUse:
    """How sequence-parallel workers served a model call."""

    communication_ms: float
    layout: str | None  # None if the call never reached them
    peak_memory: dict[int, int]  # by rank
    elapsed_ms: float = 0.0
    one_device_ms: float = 0.0  # an estimate
    tokens_a_rank: int | None = None  # where ranks share the tokens
    note: str | None = None


@dataclass(frozen=True)
class CallOutcome:
    """What became of a model call. The counts are None where the blocks cannot be seen."""

    decision: Decision
    blocks_run: int | None = None
    blocks_total: int | None = None
    workers: WorkerUse | None = None


class CallReport(TypedDict):
    stream: int | None
    conditioning: str
    reused: bool
    reason: str
    distance: float | None
    threshold: float | None
    calibration_point: tuple[float, float] | None
    blocks_run: int | None
    blocks_total: int | None


@dataclass(frozen=True)
class CallRecord(CallOutcome):
    stream: int | None = None
    conditioning: str = ""

    def skipped(self, decision: Decision) -> "CallRecord":
        """This call, as it counts when a whole evaluation is answered without the model."""
        return replace(
            self,
            decision=decision,
            blocks_run=None if self.blocks_total is None else 0,
            workers=None if self.workers is None else WorkerUse(0.0, None, {}),
        )

    def report(self) -> CallReport:
        point = self.decision.calibration_point
        return {
            "stream": self.stream,
            "conditioning": self.conditioning,
            "reused": self.decision.reuse,
            "reason": self.decision.reason.value,
            "distance": _finite(self.decision.distance),
            "threshold": self.decision.threshold,
            "calibration_point": point if point and math.isfinite(sum(point)) else None,
            "blocks_run": self.blocks_run,
            "blocks_total": self.blocks_total,
        }


def _finite(value: float | None) -> float | None:
    """JSON has no NaN, and a browser rejects a whole message that holds one."""
    return value if value is not None and math.isfinite(value) else None


def communication_share(calls: list[CallRecord], milliseconds: float) -> float | None:
    spent = [call.workers.communication_ms for call in calls if call.workers]
    return round(min(1.0, sum(spent) / milliseconds), 4) if spent else None


class LiveStepReport(TypedDict):
    """Without the sigma, because reading that would wait for the GPU."""

    index: int
    ms: float
    communication_share: float | None
    state: Literal["computed", "partial", "reused"]
    calls: list[CallReport]


class StepReport(LiveStepReport):
    sigma: float


class ModelReport(TypedDict):
    type: str
    family: str | None
    file: str | None


class DeviceReport(TypedDict):
    id: str
    name: str
    clock: str


class SettingsReport(TypedDict):
    sampler: str
    steps: int
    cfg: float | None
    seed: int | None
    latent_shape: list[int]


class MemoryReport(TypedDict):
    bytes: int
    kind: str


class RunReport(TypedDict):
    """One entry of a timing report's `runs`. Each method's report stands under its slot's name."""

    prompt_id: str | None
    sampler_node: str | None
    display_node: str | None
    cache_node: str | None
    timing_node: str | None
    model: ModelReport
    device: DeviceReport
    settings: SettingsReport
    lossy: list[str]
    cache: MethodReport | None
    parallel: MethodReport | None
    unit: str
    total_ms: float
    warmup_ms: float | None
    loading_ms: float
    extra_ms: float
    estimated_speedup: float | None
    peak_memory: MemoryReport
    calls: int
    calls_reused: int
    blocks_run: int | None
    blocks_total: int | None
    denoise_step_ms: list[float]
    steps: list[StepReport]


class ComparedRunReport(RunReport):
    measured_speedup: float | None
    doubt: str | None


class EncodeTally(MethodReport):
    node: str | None
    encoder: str
    hits: int
    misses: int
    saved_ms: float
    stored_bytes: int
    cause: str | None


class TimingReport(TypedDict):
    format: str
    version: int
    created: str
    prompt_id: str | None
    torch: str
    note: str | None
    runs: list[ComparedRunReport]
    encode_caches: list[EncodeTally]
