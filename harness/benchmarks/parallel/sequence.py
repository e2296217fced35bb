"""Workers against one process, with one thread each and the same attention kernel."""

import math
from typing import Any, cast

from ....cache_backends.cache_dit import CacheDiTConfig
from ....runtime.devices import Clock
from ....runtime.methods.cache import with_cache
from ....runtime.methods.cache_dit import CacheDiTMethod
from ....runtime.parallel.host.arrangement import Settings
from ....runtime.parallel.host.method import ParallelReport
from ....runtime.parallel.host.proxy import load_in_workers
from ....runtime.parallel.layout import TENSOR_PARALLEL
from ....runtime.parallel.weights.files import ModelFile
from ....runtime.reporting import journal
from ...console import Row, print_targets, say
from ..stopwatch import sampling_of, speedups
from .ceiling import in_every_worker
from .subjects import NETWORKS, devices_of, latent_of, one_step, random_weights, saved

STEPS, DEPTH = 12, 8
LENGTHS = (64, 256, 1024, 3072)
LONG = 3000  # tokens, from which the target holds
TARGET = 0.9  # of the ceiling
HEADER = ["Model", "Tokens", "Variant", "Speed-up", "Of the ceiling", "Communication", "Node warns"]


def run_benchmark(
    rounds: int, width: int | None, device_list: str, lengths: list[int] | None
) -> bool:
    """Prints a table, and returns whether every target was met."""
    devices, rows = devices_of(device_list), []
    width = width or (256 if "cpu" in devices[0] else 1536)
    for name in NETWORKS:
        with saved(name, width, DEPTH) as file:
            models = _models(file, devices)
            for tokens in lengths or LENGTHS:
                say(f"Measuring {name} at {tokens} tokens")
                rows += _rows(name, file, models, tokens, rounds)
    caption = random_weights(width, DEPTH, STEPS, models["plain"].model.remote.devices, rounds)
    return print_targets([*HEADER, f"{TARGET:.0%} met"], rows, caption)


def _models(file: ModelFile, devices: tuple[str, ...]) -> dict[str, Any]:
    """Loads the model once for each variant, since runs overlap and a model has one at a time."""
    cache = CacheDiTMethod(CacheDiTConfig(rdt=0.99, warmup=1))
    return {
        "alone": file.load(),
        "plain": load_in_workers(file, devices, Settings()),
        "tensor": load_in_workers(file, devices, Settings(weights=TENSOR_PARALLEL)),
        "Cache-DiT": with_cache(load_in_workers(file, devices, Settings()), cache),
    }


def _rows(
    name: str, file: ModelFile, models: dict[str, Any], tokens: int, rounds: int
) -> list[Row]:
    models = {k: model for k, model in models.items() if k != "Cache-DiT" or tokens >= LONG}
    variants = {
        k: sampling_of(model, latent_of(name, tokens), STEPS) for k, model in models.items()
    }
    workers, runs = models["plain"].model.remote.workers, {}
    for variant, model in models.items():  # apart, since in lockstep a run's time has others' turns
        sampling_of(model, latent_of(name, 64), 2)(lambda *_: None)  # loads and warms up
        if variant != "alone":
            steps = STEPS if variant == "Cache-DiT" else 3
            sampling_of(model, latent_of(name, tokens), steps)(lambda *_: None)
            runs[variant] = journal.current_runs()[-1:]
    if tokens >= LONG:
        in_every_worker(workers, 1, one_step, name, file.path, tokens)(lambda: None)
        variants["in each"] = in_every_worker(workers, STEPS, one_step, name, file.path, tokens)
    measured = speedups(variants, rounds, Clock(models["alone"].load_device).wait)
    ceiling = len(workers.ranks) * measured.get("in each", math.nan)
    ceiling_row: Row = [name, str(tokens), "ceiling", f"{ceiling:.2f}x", "", "", "", ""]
    rows = [ceiling_row] if tokens >= LONG else []
    for variant in list(models)[1:]:
        (run,), share = runs[variant], measured[variant] / ceiling
        report = cast(ParallelReport, run["parallel"])
        is_cached = variant == "Cache-DiT"
        blocks = f", Cache-DiT, {run['blocks_run']} of {run['blocks_total']} blocks" * is_cached
        met = share >= TARGET if variant == "plain" and tokens >= LONG else ""
        speed = f"{measured[variant]:.2f}x", "" if is_cached or tokens < LONG else f"{share:.0%}"
        reported = f"{report['communication_share']:.0%}", "yes" if report["warning"] else "no"
        rows.append([name, str(tokens), report["layout"] + blocks, *speed, *reported, met])
    return rows
