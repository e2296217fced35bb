"""Adds the workers' layout, communication time and memory to a run's report."""

from dataclasses import dataclass

import torch

from ...blocks.memory import MemoryPlan
from ...reporting.records import (
    MethodReport,
    Note,
    WorkerUse,
    method_report,
)
from ...sampling.job import SamplingJob
from ...sampling.method import Method, MethodRun
from ...sampling.timeline import Timeline

# Under this many tokens, a GPU spends a layer's time on reading its weights, which every rank
# does in full: an RTX 4090 computes 160 times and an H100 300 times for each byte that it reads.
LEAST_TOKENS_A_RANK = 256
LEAST_GAIN = 1.25  # to not warn; the estimate counts a call's fixed costs as if they divided
REMEDY = "It pays on larger pictures and longer videos"


class ParallelReport(MethodReport):
    devices: list[str]
    layout: str
    weights: str
    communication_share: float
    peak_memory_bytes: list[int | None]


@dataclass(frozen=True)
class ParallelMethod(Method):
    slot = "parallel"

    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> MethodRun:
        remote = job.guider.model_patcher.model.remote
        return ParallelRun(remote.devices, remote.arrangement.weights, job.cfg)


@dataclass
class ParallelRun(MethodRun):
    devices: tuple[str, ...]
    weights: str
    cfg: float | None

    def report(self, timeline: Timeline, latent: torch.Tensor) -> ParallelReport | None:
        calls = timeline.calls()
        uses = [call.workers for call in calls if call.workers]
        layout = ", ".join(dict.fromkeys(use.layout for use in uses if use.layout))
        if not layout:
            return None
        share = timeline.communication_share()
        peaks = {rank: peak for use in uses for rank, peak in use.peak_memory.items()}
        text = f"{layout} on {', '.join(self.devices)} spent {share:.0%} of the time communicating."
        notes = [Note(note, True) for note in dict.fromkeys(use.note for use in uses) if note]
        served = [use for use in uses if use.layout]
        if why := why_no_gain(served[len(timeline.evaluations[0].calls) :] or served):
            can_split = self.cfg not in (None, 1) and "CFG" not in layout
            remedy = REMEDY + ", or with cfg_parallel" * can_split
            notes.append(Note(f"{why}, so one device may be as fast. {remedy}.", True))
        return {
            "devices": list(self.devices),
            "layout": layout,
            "weights": self.weights,
            "communication_share": share,
            "peak_memory_bytes": [peaks.get(rank) for rank in range(len(self.devices))],
            **method_report(text, *notes),
        }


def why_no_gain(uses: list[WorkerUse]) -> str | None:
    tokens = [use.tokens_a_rank for use in uses]
    if None not in tokens and (most := max(filter(None, tokens))) < LEAST_TOKENS_A_RANK:
        return f"the sequence is too short to gain: each device has {most} tokens"
    if sum(use.one_device_ms for use in uses) < LEAST_GAIN * sum(use.elapsed_ms for use in uses):
        return "communicating takes most of what the other devices save"
    return None
