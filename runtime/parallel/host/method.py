"""The loader's part in a run's report. The workers' part in sampling belongs to the model."""

from dataclasses import dataclass

import torch

from ...blocks.memory import MemoryPlan
from ...reporting.records import (
    MethodReport,
    Note,
    communication_share,
    method_report,
)
from ...sampling.job import SamplingJob
from ...sampling.method import Method, MethodRun
from ...sampling.timeline import Timeline

TOO_MUCH_COMMUNICATION = Note(
    "that is most of it, so one device would be about as fast. It pays on larger pictures and "
    "longer videos, or with cfg_parallel.",
    is_warning=True,
)


class ParallelReport(MethodReport):
    devices: list[str]
    layout: str
    communication_share: float
    peak_memory_bytes: list[int | None]


@dataclass(frozen=True)
class ParallelMethod(Method):
    slot = "parallel"

    devices: tuple[str, ...]

    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> MethodRun:
        return ParallelRun(self.devices)


@dataclass
class ParallelRun(MethodRun):
    devices: tuple[str, ...]

    def report(self, timeline: Timeline, latent: torch.Tensor) -> ParallelReport | None:
        calls = timeline.calls()
        uses = [call.workers for call in calls if call.workers]
        layout = ", ".join(dict.fromkeys(use.layout for use in uses if use.layout))
        if not layout:
            return None
        share = communication_share(calls, timeline.total_ms()) or 0.0
        peaks = {rank: peak for use in uses for rank, peak in use.peak_memory.items()}
        text = f"{layout} on {', '.join(self.devices)} spent {share:.0%} of the time communicating."
        notes = [TOO_MUCH_COMMUNICATION] if share > 0.5 else []
        return {
            "devices": list(self.devices),
            "layout": layout,
            "communication_share": share,
            "peak_memory_bytes": [peaks.get(rank) for rank in range(len(self.devices))],
            **method_report(text, *notes),
        }
