"""A finished run as plain data: one entry of a timing report's `runs`."""

import time
from typing import cast

import torch

from ...devices import name_of
from ...models.registry import find_family, model_name
from ...reporting import journal
from ...reporting.events import PageEvents
from ...reporting.graph import display_id
from ...reporting.records import MethodReport, RunReport
from ..job import SamplingJob
from ..method import MethodRun
from ..timeline import Timeline


def publish(
    job: SamplingJob,
    timeline: Timeline,
    runs: dict[str, MethodRun],
    latent: torch.Tensor,
    events: PageEvents,
) -> None:
    """Sends a run's reports to the log, the timing report and the page."""
    reports = {
        slot: report for slot, run in runs.items() if (report := run.report(timeline, latent))
    }
    summary = _summarise(job, timeline, reports, latent)
    journal.add_run(summary)
    for slot in sorted(reports):
        journal.log(reports[slot])
    events.send("run", summary)


def _summarise(
    job: SamplingJob,
    timeline: Timeline,
    reports: dict[str, MethodReport],
    latent: torch.Tensor,
) -> RunReport:
    clock, steps, calls = timeline.clock, timeline.steps(), timeline.calls()
    model = job.guider.model_patcher.model
    family = find_family(model)
    counted = bool(calls) and all(call.blocks_run is not None for call in calls)
    elapsed_ms = (time.perf_counter() - job.started) * 1000
    summary: RunReport = {
        "prompt_id": journal.executing_prompt(),
        "sampler_node": journal.executing_node(),
        "display_node": display_id(journal.executing_node()),
        "cache_node": job.nodes.get("cache"),
        "timing_node": job.nodes.get("timing"),
        "model": {
            "type": model_name(model),
            "family": family.name if family else None,
            "file": job.file_name or None,
        },
        "device": {"id": str(clock.device), "name": name_of(clock.device), "clock": clock.kind},
        "settings": {
            "sampler": job.schedule.sampler,
            "steps": job.schedule.steps,
            "cfg": job.cfg,
            "seed": job.seed,
            "latent_shape": list(latent.shape),
        },
        "lossy": job.lossy,
        "cache": None,
        "parallel": None,
        "unit": timeline.unit,
        "total_ms": round(timeline.total_ms(), 3),
        "warmup_ms": _rounded(timeline.warmup_ms()),
        "loading_ms": round(job.loading_ms, 3),
        "extra_ms": round(max(0.0, elapsed_ms - timeline.total_ms()), 3),
        "estimated_speedup": _rounded(timeline.estimated_speedup()) if job.lossy else None,
        "peak_memory": {"bytes": timeline.peak_memory, "kind": clock.memory_kind},
        "calls": len(calls),
        "calls_reused": sum(call.decision.reuse for call in calls),
        "blocks_run": sum(call.blocks_run or 0 for call in calls) if counted else None,
        "blocks_total": sum(call.blocks_total or 0 for call in calls) if counted else None,
        "denoise_step_ms": [step["ms"] for step in steps],
        "steps": steps,
    }
    return cast(RunReport, {**summary, **reports})


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 3)
