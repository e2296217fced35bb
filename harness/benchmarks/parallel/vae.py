"""Decoding in workers against one process, with one thread each."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ....runtime.parallel.device_lists import DEFAULT_TIMEOUT
from ....runtime.parallel.host.vae import in_workers
from ....runtime.parallel.weights.files import VaeFile
from ...console import Row, print_targets, say
from ...demo.standins import encoders
from ..stopwatch import speedups
from .ceiling import in_every_worker, in_this_process
from .subjects import devices_of

TARGET = 0.85  # of the ceiling
SUBJECTS = {  # the network, and a latent
    "FLUX": (encoders.flux_vae, (1, 16, 32, 32)),
    "Wan": (encoders.wan_vae, (1, 16, 2, 24, 12)),
}


def _decoding(vae: Any, shape: tuple[int, ...]) -> Callable[[], object]:
    return torch.inference_mode()(partial(vae.decode, torch.randn(shape)))


def whole_decoding(path: str, shape: tuple[int, ...]) -> Callable[[], object]:
    return _decoding(VaeFile(path).load(), shape)


def run_benchmark(
    rounds: int, width: int | None, device_list: str, lengths: list[int] | None
) -> bool:
    devices, rows = devices_of(device_list), list[Row]()
    for name, (network, shape) in SUBJECTS.items():
        say(f"Measuring {name}")
        shape = shape if "cpu" in devices[0] else (*shape[:-2], *(4 * n for n in shape[-2:]))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            file = VaeFile(str(Path(scratch, "vae.safetensors")))
            encoders.save_random(network(), Path(file.path))
            spread: Any = in_workers(file.load(), file, devices, DEFAULT_TIMEOUT)
            workers = spread.first_stage_model.workers()
            jobs = {
                "alone": in_this_process(1, whole_decoding(file.path, shape)),
                "in each": in_every_worker(workers, 1, whole_decoding, file.path, shape),
                "spread": in_this_process(1, _decoding(spread, shape)),
            }
            speedups(jobs, 1, lambda: None)  # loads and warms up
            measured = speedups(jobs, rounds, lambda: None)  # a decoding ends on the CPU
        ceiling = len(workers.ranks) * measured["in each"]
        share = measured["spread"] / ceiling
        figures = f"{ceiling:.2f}x", f"{measured['spread']:.2f}x", f"{share:.0%}"
        rows.append([name, str(shape[2:]), *figures, share >= TARGET])
    header = ["VAE", "Latent", "Ceiling", "Speed-up", "Of the ceiling", f"{TARGET:.0%} met"]
    where = f"on {', '.join(devices)}, median of {rounds} rounds"
    return print_targets(header, rows, f"Full-size VAEs with random weights, {where}.")
