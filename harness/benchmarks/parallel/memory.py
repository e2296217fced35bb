"""The RAM that a large model takes in all processes together, from loading to sampling."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import comfy.model_management
import psutil

from ....runtime.parallel.host.arrangement import WORKING_BLOCKS, Settings, gigabytes
from ....runtime.parallel.host.proxy import load_in_workers
from ....runtime.parallel.layout import REPLICATED, SHARDED, TENSOR_PARALLEL
from ...console import Row, print_targets, say
from ...demo.sampling import sample
from ...errors import HarnessError
from .subjects import devices_of, latent_of, saved

DEPTH, TOKENS, MOST_OF_THE_FILE = 16, 64, 1.3
HEADER = [
    *("Weights", "A rank keeps", "With gathered blocks", "1/N and two blocks"),
    *("All at the peak", "Of the file", "Met"),
]


def _pss() -> int:
    """Returns the RAM of this process and its children, counting shared pages once."""
    host = psutil.Process()
    return sum(each.memory_full_info().pss for each in (host, *host.children(recursive=True)))


@contextmanager
def _watching() -> Iterator[list[int]]:
    readings, done = [_pss()], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            readings.append(_pss())

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()


def run_benchmark(
    rounds: int, width: int | None, device_list: str, lengths: list[int] | None
) -> bool:
    if not psutil.LINUX:
        raise HarnessError("Only Linux tells how much of their shared memory processes hold.")
    devices, rows, latent = devices_of(device_list), list[Row](), latent_of("Wan", TOKENS)
    with saved("Wan", 256, 1) as small, saved("Wan", width or 1536, DEPTH) as file:
        size = Path(file.path).stat().st_size
        for how in (REPLICATED, SHARDED, TENSOR_PARALLEL):
            say(f"Measuring {how} weights")
            idle = load_in_workers(small, devices, Settings(weights=how))
            sample(idle, latent, 1)  # so that the workers have imported all that they need
            comfy.model_management.unload_all_models()
            with _watching() as readings:
                model = load_in_workers(file, devices, Settings(weights=how))
                sample(model, latent, 2)
            remote, peak = model.model.remote, max(readings) - readings[0]
            block = remote.description.block_size
            held = remote.size + WORKING_BLOCKS * block
            limit = size / len(devices) + WORKING_BLOCKS * block
            met = peak <= MOST_OF_THE_FILE * size and (how != SHARDED or held <= limit)
            kept = f"{remote.size / 1e9:.3f} GB"
            bounds = (f"{each / 1e9:.3f} GB" * (how == SHARDED) for each in (held, limit))
            rows.append([how, kept, *bounds, f"{peak / 1e9:.2f} GB", f"{peak / size:.2f}x", met])
            remote.workers.close()
            del idle, model, remote
            gc.collect()
    caption = f"A Wan of {gigabytes(size)} in fp32, {DEPTH} blocks, on {', '.join(devices)}."
    return print_targets(HEADER, rows, caption)
