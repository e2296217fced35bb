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
from ...console import markdown_table, say
from ..sampling import job
from ..stopwatch import speedups
from .ceiling import in_every_worker
from .subjects import NETWORKS, devices_of, latent_of, one_step, saved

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
    print(markdown_table([*HEADER, f"{TARGET:.0%} met"], rows))
    print(
        f"\nRandom weights of width {width}, {DEPTH} blocks, {STEPS} euler steps, on "
        f"{', '.join(models['plain'].model.remote.devices)}, median of {rounds} rounds."
    )
    return all(row[-1] != "NO" for row in rows)


def _models(file: ModelFile, devices: tuple[str, ...]) -> dict[str, Any]:
    """Each is loaded by itself, because their runs overlap and a model has one run at a time."""
    cache = CacheDiTMethod(CacheDiTConfig(rdt=0.99, warmup=1))
    return {
        "alone": file.load(),
        "plain": load_in_workers(file, devices, Settings()),
        "tensor": load_in_workers(file, devices, Settings(weights=TENSOR_PARALLEL)),
        "Cache-DiT": with_cache(load_in_workers(file, devices, Settings()), cache),
    }


def _rows(
    name: str, file: ModelFile, models: dict[str, Any], tokens: int, rounds: int
) -> list[list[str]]:
    models = {k: model for k, model in models.items() if k != "Cache-DiT" or tokens >= LONG}
    jobs = {k: job(model, latent_of(name, tokens), STEPS) for k, model in models.items()}
    workers, runs = models["plain"].model.remote.workers, {}
    for variant, model in models.items():  # apart, since in lockstep a run's time has others' turns
        job(model, latent_of(name, 64), 2)(lambda *_: None)  # loads and warms up
        if variant != "alone":
            job(model, latent_of(name, tokens), STEPS if variant == "Cache-DiT" else 3)(
                lambda *_: None
            )
            runs[variant] = journal.current_runs()[-1:]
    if tokens >= LONG:
        in_every_worker(workers, 1, one_step, name, file.path, tokens)(lambda: None)
        jobs["in each"] = in_every_worker(workers, STEPS, one_step, name, file.path, tokens)
    measured = speedups(jobs, rounds, Clock(models["alone"].load_device).wait)
    ceiling = len(workers.ranks) * measured.get("in each", math.nan)
    rows = [[name, str(tokens), "ceiling", f"{ceiling:.2f}x", "", "", "", ""]] * (tokens >= LONG)
    for variant in list(models)[1:]:
        (run,), share = runs[variant], measured[variant] / ceiling
        report = cast(ParallelReport, run["parallel"])
        is_cached = variant == "Cache-DiT"
        blocks = f", Cache-DiT, {run['blocks_run']} of {run['blocks_total']} blocks" * is_cached
        met = ("yes" if share >= TARGET else "NO") if variant == "plain" and tokens >= LONG else ""
        rows.append(
            [
                *(name, str(tokens), report["layout"] + blocks, f"{measured[variant]:.2f}x"),
                *(
                    "" if is_cached or tokens < LONG else f"{share:.0%}",
                    f"{report['communication_share']:.0%}",
                ),
                *("yes" if report["warning"] else "no", met),
            ]
        )
    return rows
