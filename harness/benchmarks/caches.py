"""How much of the skipped blocks' time the caches deliver, and what they cost when they miss."""

import logging
import time
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import comfy.model_management
import torch

from ...cache_backends.auto.config import AutoCacheConfig
from ...cache_backends.cache_dit import CacheDiTConfig
from ...cache_backends.teacache import TeaCacheConfig
from ...nodes.auto_cache import ApplyAutoCache
from ...nodes.learn_profile import LearnProfile
from ...nodes.speed_up import SpeedUp
from ...runtime.devices import Clock, name_of
from ...runtime.methods.auto_cache import AutoCacheMethod
from ...runtime.methods.cache import with_cache
from ...runtime.methods.cache_dit import CacheDiTMethod
from ...runtime.methods.teacache import TeaCacheMethod
from ...runtime.methods.timing import Timing
from ...runtime.reporting import journal
from ...runtime.reporting.records import RunReport
from ...runtime.sampling.plan import with_method
from ..console import Row, print_targets, say
from ..demo import architectures
from ..demo.sampling import loaded, sample, temporary_folders
from ..demo.standins.pixel_models import pixel_model
from .stopwatch import Sampling, sampling_of, speedups

STEPS = 12
AUTO_2, PROFILE_4 = "Auto Cache, 2", "Auto Cache with a profile, 4"
MOST_PLANNING_SECONDS, PLANNED_STEPS = 1.0, 50
REAL_STEPS, MOST_OWN_SECONDS = 28, 1.0
LEAST_EFFICIENCY, LEAST_FOR_AUTO = 0.92, 0.95
MOST_OVERHEAD = {"timing": 0.01, "TeaCache, never hits": 0.02, "Cache-DiT, never hits": 0.02}


def _with_profile(model: Any, latent: torch.Tensor, steps: int, speedup: float) -> Any:
    with temporary_folders():
        for seed in (1, 2):
            sample(LearnProfile.execute(model, "benchmark")[0], latent, steps, seed=seed)
        return ApplyAutoCache.execute(model, speedup, "benchmark")[0]


def _planning_row() -> Row:
    """Times planning as a first run less a second, which has the plan, on a tiny model."""
    latent = torch.zeros(1, 16, 8, 8)
    model = _with_profile(loaded(architectures.flux(double=1, single=1)), latent, PLANNED_STEPS, 2)
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        sample(model, latent, PLANNED_STEPS)
        seconds.append(time.perf_counter() - started)
    planning, name = seconds[0] - seconds[1], f"Choosing half of {PLANNED_STEPS} evaluations"
    met = planning < MOST_PLANNING_SECONDS
    return ["Any", name, "", f"{planning:.2f} s", f"under {MOST_PLANNING_SECONDS:g} s", met]


def _gaussian_noise(x: torch.Tensor, sigma: torch.Tensor, _: object) -> torch.Tensor:
    """It is exact for pictures whose values have a mean of 1 and a variance of 1."""
    return (x - 1) * float(sigma[0] / (1 + sigma[0] ** 2))


def _real_size_row(name: str, shape: tuple[int, ...]) -> Row:
    """Times a fast picture less a plain one, on a model that takes next to no time."""
    model, latent, seconds = pixel_model(_gaussian_noise, "flow"), torch.zeros(shape), []
    decoder = SimpleNamespace(decode=lambda x: x[:, :3].movedim(1, -1).sigmoid())
    with temporary_folders():
        sped_up = SpeedUp.execute(model, cast(Any, decoder))[0]
        for seed, each in enumerate((sped_up, sped_up, model, sped_up)):
            started = time.perf_counter()
            sample(each, latent, REAL_STEPS, seed=seed)
            seconds.append(time.perf_counter() - started)
    run, own = journal.current_runs()[-1], seconds[-1] - seconds[-2]
    calls, target = f"{run['calls_reused']} steps skipped", f"under {MOST_OWN_SECONDS:g} s"
    met = run["calls_reused"] > 0 and own < MOST_OWN_SECONDS
    return [name, f"Speed Up's own time in {REAL_STEPS} steps", calls, f"{own:.2f} s", target, met]


def _variants(model: Any, latent: torch.Tensor) -> dict[str, Any]:
    def teacache(threshold: float) -> Any:
        return with_cache(model, TeaCacheMethod(TeaCacheConfig(rel_l1_thresh=threshold)))

    def cache_dit(**settings: Any) -> Any:
        return with_cache(model, CacheDiTMethod(CacheDiTConfig(**settings)))

    # Random weights have no natural threshold, so the limit on skips in a row sets the pattern.
    return {
        "plain": model,
        "timing": with_method(model, Timing()),
        "TeaCache, never hits": teacache(1e-9),
        "Cache-DiT, never hits": cache_dit(rdt=1e-9, warmup=1),
        AUTO_2: with_cache(model, AutoCacheMethod(AutoCacheConfig(2))),
        PROFILE_4: _with_profile(model, latent, STEPS, 4),
        "TeaCache": teacache(10),
        "Cache-DiT": cache_dit(rdt=0.99, warmup=2),
        "Cache-DiT, TaylorSeer": cache_dit(rdt=0.99, warmup=2, calibrator="taylorseer"),
    }


def _row(name: str, speedup: float, run: RunReport) -> Row:
    assert run["blocks_total"] and run["blocks_run"]
    ratio = run["blocks_total"] / run["blocks_run"]
    if name in MOST_OVERHEAD:
        overhead = 1 / speedup - 1
        measured, target = f"costs {overhead:+.1%}", f"at most {MOST_OVERHEAD[name]:.0%}"
        met = ratio == 1 and overhead <= MOST_OVERHEAD[name]
    else:
        measured = f"{speedup:.2f}x, {speedup / ratio:.1%} of {ratio:.2f}x"
        least = LEAST_FOR_AUTO if name in (AUTO_2, PROFILE_4) else LEAST_EFFICIENCY
        target = f"at least {least:.0%}"
        met = ratio > 1 and speedup / ratio >= least
    blocks = f"{run['blocks_run']} of {run['blocks_total']}"
    return [name, blocks, measured, target, met]


def run_benchmark(rounds: int, width: int | None, pixels: int | None) -> bool:
    """Prints a table, and returns whether every target was met."""
    device = comfy.model_management.get_torch_device()
    width = width or (512 if device.type == "cpu" else 1536)
    pixels = pixels or (192 if device.type == "cpu" else 1024)
    clock, side = Clock(device), pixels // 8
    torch.manual_seed(0)
    torch.set_num_threads(1)  # several would wait for each other whenever the machine is busy
    logging.getLogger("slipstream").setLevel(logging.ERROR)
    families = {
        "FLUX, 4 + 8 blocks": (partial(architectures.flux, width, 4, 8), (1, 16, side, side)),
        "Wan, 12 blocks": (partial(architectures.wan, width, 12), (1, 16, 1, side, side)),
    }
    rows = []
    for family, (build, shape) in families.items():
        say(f"Measuring {family}")
        variants: dict[str, Sampling] = {
            name: sampling_of(model, torch.zeros(shape), STEPS)
            for name, model in _variants(loaded(build()), torch.zeros(shape)).items()
        }
        runs = {}
        for name in list(variants)[1:]:  # warms up, too
            variants[name](lambda *_: None)
            runs[name] = journal.current_runs()[-1]
        measured = speedups(variants, rounds, clock.wait)
        for name, run in runs.items():
            rows.append([family, *_row(name, measured[name], run)])
    rows.append(_planning_row())
    rows.append(_real_size_row("FLUX's latent at 1024 px", (1, 16, 128, 128)))
    rows.append(_real_size_row("Wan's latent at 480p", (1, 16, 21, 60, 104)))
    return print_targets(
        ["Model", "Variant", "Blocks run", "Measured", "Target", "Met"],
        rows,
        f"Random weights of width {width}, {(side // 2) ** 2} tokens, {STEPS} euler steps, "
        f"median of {rounds} rounds, on {name_of(device)}.",
    )
