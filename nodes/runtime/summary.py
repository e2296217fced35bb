"""A finished run as plain data: one entry of a timing report's `runs`."""

from dataclasses import asdict
from typing import Any

import torch

from .diagnosis import extra_evaluations, not_finite, outcome
from .families import find_family, model_name
from .memory import Room
from .parallel.remote import remote_of
from .run import CacheConfig, Run
from .timeline import communication_share


def summarise(
    run: Run,
    cache: CacheConfig | None,
    replaced: str | None,
    room: Room | None,
    guider: Any,
    seed: int | None,
    latent: torch.Tensor,
) -> dict[str, Any]:
    timeline, clock = run.timeline, run.timeline.clock
    steps, calls = timeline.steps(), timeline.calls()
    family = find_family(guider.model_patcher.model)
    counted = bool(calls) and all(call.blocks_run is not None for call in calls)
    return {
        "model": {
            "type": model_name(guider.model_patcher.model),
            "family": family and family.name,
            "file": run.file_name or None,
        },
        "device": {"id": str(clock.device), "name": clock.device_name(), "clock": clock.kind},
        "settings": {
            "sampler": run.schedule.sampler,
            "steps": run.schedule.steps,
            "cfg": getattr(guider, "cfg1", getattr(guider, "cfg", None)),
            "seed": seed,
            "latent_shape": list(latent.shape),
        },
        "cache": None if cache is None else _cache_summary(run, cache, replaced, room, latent),
        "parallel": _parallel_summary(run, guider.model_patcher.model),
        "unit": timeline.unit,
        "total_ms": round(timeline.total_ms(), 3),
        "warmup_ms": _rounded(timeline.warmup_ms()),
        "estimated_speedup": None if cache is None else _rounded(timeline.estimated_speedup()),
        "peak_memory": {"bytes": clock.peak_memory(), "kind": clock.memory_kind},
        "calls": len(calls),
        "calls_reused": sum(call.decision.reuse for call in calls),
        "blocks_run": sum(call.blocks_run or 0 for call in calls) if counted else None,
        "blocks_total": sum(call.blocks_total or 0 for call in calls) if counted else None,
        "denoise_step_ms": [step["ms"] for step in steps],
        "steps": steps,
    }


def _cache_summary(
    run: Run, cache: CacheConfig, replaced: str | None, room: Room | None, latent: torch.Tensor
) -> dict[str, Any]:
    notes = list(run.spans.notes) if run.spans else []
    polynomial = ", ".join(run.spans.polynomials) if run.spans else ""
    if room and room.cache_device == "cpu" != getattr(cache, "cache_device", None):
        notes.append(f"Its {room.cache_bytes / 1e9:.1f} GB stayed on the CPU, to spare VRAM.")
    if replaced:
        notes.append(f"It replaced the {replaced} that an earlier node put on this model.")
    calls, budget = run.timeline.calls(), run.budget
    idle = not any(call.decision.reuse for call in calls)
    if not idle and (budget.adds_noise if budget else run.schedule.injects_noise):
        notes.append(
            f"Warning: {run.schedule.sampler} adds fresh noise at every step, which a reused "
            "step cannot see. Expect lower fidelity, or use a sampler such as euler."
        )
    elif not idle and budget and budget.only_holds:
        notes.append(
            f"Warning: forecasts cannot be corrected afterwards under {run.schedule.sampler}, "
            "so skipped steps repeat the last one. Expect lower fidelity, or use a sampler such "
            "as euler."
        )
    notes += extra_evaluations(run.timeline.evaluations)
    title = f"{cache.name} ({polynomial})" if polynomial else cache.name
    result = outcome(cache, calls, run.schedule.steps, budget.held_back if budget else "")
    if not latent.isfinite().all():
        result = not_finite(calls)
    if run.core_cache:
        result = f"Warning: it is off, because a later node put {run.core_cache} on this model."
    message = " ".join([f"{title}: {result}", *notes])
    return {
        "name": cache.name,
        "settings": asdict(cache),
        "polynomial": polynomial or None,
        "signal": next(iter(run.spans.polynomials.values()), None) if run.spans else None,
        "memory": room and asdict(room),
        "message": message,
        "warning": idle or "Warning:" in message,
    }


def _parallel_summary(run: Run, model: Any) -> dict[str, Any] | None:
    tickets = [ticket for ticket in run.tickets if ticket.layout is not None]
    remote = remote_of(model)
    if not tickets or remote is None:
        return None
    devices, layout = remote.pool.devices, ", ".join({str(t.layout): 0 for t in tickets})
    share = communication_share(run.timeline.calls(), run.timeline.total_ms()) or 0.0
    message = f"{layout} on {', '.join(devices)} spent {share:.0%} of the time communicating."
    if share > 0.5:
        message += (
            " Warning: that is most of it, so one device would be about as fast. It pays on "
            "larger pictures and longer videos, or with cfg_parallel."
        )
    peaks = {rank: peak for ticket in tickets for rank, peak in ticket.peak_memory.items()}
    return {
        "devices": list(devices),
        "layout": layout,
        "communication_share": share,
        "peak_memory_bytes": [peaks.get(rank) for rank in range(len(devices))],
        "message": message,
        "warning": share > 0.5,
    }


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 3)
