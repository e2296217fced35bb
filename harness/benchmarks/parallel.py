"""Two ranks against one process, with one thread each and the same attention kernel."""

import logging
import tempfile
from pathlib import Path
from typing import Any, cast

import comfy.sd
import torch

from ...cache_backends.cache_dit import CacheDiTConfig
from ...runtime.methods.cache import with_cache
from ...runtime.methods.cache_dit import CacheDiTMethod
from ...runtime.parallel.host.method import ParallelReport
from ...runtime.parallel.host.proxy import load_in_workers
from ...runtime.parallel.layout import choose_devices, has_nccl
from ...runtime.reporting import journal
from ...runtime.reporting.clock import clock_for
from ..console import markdown_table, say
from ..demo import architectures
from ..errors import HarnessError
from .sampling import job
from .stopwatch import speedups

STEPS, DEPTH = 12, 8
LENGTHS = (16, 64, 256, 1024, 3072, 6144)
LONG = 3000  # tokens, from which the targets hold
TARGETS = {"plain": 1.6, "Cache-DiT": 3.2}


def run_benchmark(
    rounds: int, width: int | None, device_list: str, lengths: list[int] | None
) -> bool:
    """Prints a table, and returns whether every target was met."""
    try:
        devices, why_not = choose_devices(device_list, torch.cuda.device_count(), has_nccl())
    except ValueError as error:
        raise HarnessError(str(error)) from error
    if not devices:
        raise HarnessError(f"There is nothing to measure: {why_not}")
    width = width or (256 if devices[0] == "cpu" else 1536)
    torch.manual_seed(0)
    torch.set_num_threads(1)  # which the workers inherit
    logging.getLogger("slipstream").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        path = Path(scratch, "wan.safetensors")
        architectures.save(architectures.wan(width, DEPTH), path)
        alone = comfy.sd.load_diffusion_model(str(path))
        # Two models, because their runs overlap and a model has one run at a time.
        plain, cached = (
            load_in_workers(str(path), {}, devices, "auto", False, 900) for _ in range(2)
        )
        cached = with_cache(cached, CacheDiTMethod(CacheDiTConfig(rdt=0.99, warmup=1)))
        rows = []
        for tokens in lengths or LENGTHS:
            say(f"Measuring {tokens} tokens")
            models = {"plain": plain, **({"Cache-DiT": cached} if tokens >= LONG else {})}
            rows += _rows(alone, models, tokens, rounds)
    header = ["Tokens", "Variant", "Blocks run", "Speed-up", "Communication", "Target", "Met"]
    print(markdown_table(header, rows))
    print(
        f"\nWan with random weights of width {width}, {DEPTH} blocks, {STEPS} euler steps, "
        f"{plain.model.remote.whole} on {', '.join(devices)}, median of {rounds} rounds."
    )
    return all(row[-1] != "NO" for row in rows)


def _rows(alone: Any, models: dict[str, Any], tokens: int, rounds: int) -> list[list[str]]:
    latent = torch.zeros(1, 16, 1, 8, tokens // 2)
    jobs = {name: job(model, latent, STEPS) for name, model in {"alone": alone, **models}.items()}
    for model in (alone, *models.values()):
        job(model, latent[..., :8], 2)(lambda *_: None)  # loads and warms up
    measured = speedups(jobs, rounds, clock_for(alone.load_device).wait)
    rows = []
    for name in models:
        # Alone, because in lockstep a run's time includes the other jobs' turns.
        jobs[name](lambda *_: None)
        run = journal.current_runs()[-1]
        target = [f"{TARGETS[name]}x", "yes" if measured[name] >= TARGETS[name] else "NO"]
        blocks = f"{run['blocks_run']} of {run['blocks_total']}"
        share = cast(ParallelReport, run["parallel"])["communication_share"]
        figures = [str(tokens), name, blocks, f"{measured[name]:.2f}x", f"{share:.0%}"]
        rows.append(figures + (target if tokens >= LONG else ["", ""]))
    return rows
