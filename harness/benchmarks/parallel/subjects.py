"""The models that the workers' benchmarks sample, with random weights."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from comfy.nested_tensor import NestedTensor

from ....runtime.parallel.device_lists import choose_devices, gpu_count
from ....runtime.parallel.weights.files import ModelFile
from ...demo import architectures
from ...demo.sampling import sample
from ...errors import HarnessError

NETWORKS: dict[str, Callable[[int, int], Any]] = {
    "Wan": architectures.wan,
    "LTX-2": architectures.ltx2,
}
AUDIO_TOKENS = 64


def devices_of(text: str) -> tuple[str, ...]:
    """Parses a list of devices, and limits this process, and so its workers, to one thread."""
    try:
        devices, why_not = choose_devices(text, gpu_count(), True)
    except ValueError as error:
        raise HarnessError(str(error)) from error
    if not devices:
        raise HarnessError(f"There is nothing to measure: {why_not}")
    torch.set_num_threads(1)
    logging.getLogger("slipstream").setLevel(logging.ERROR)
    return devices


@contextmanager
def saved(name: str, width: int, depth: int) -> Iterator[ModelFile]:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        path = Path(scratch, "random.safetensors")
        architectures.save(NETWORKS[name](width, depth), path)
        yield ModelFile(str(path))


def latent_of(name: str, tokens: int) -> Any:
    if name == "Wan":
        return torch.zeros(1, 16, 1, 8, tokens // 2)
    return NestedTensor(
        (torch.zeros(1, 128, 4, 4, tokens // 16), torch.zeros(1, 8, AUDIO_TOKENS, 16))
    )


def random_weights(width: int, depth: int, steps: int, devices: Sequence[str], rounds: int) -> str:
    """Returns the caption of a table of measurements on these models."""
    return (
        f"Random weights of width {width}, {depth} blocks, {steps} euler steps, on "
        f"{', '.join(devices)}, median of {rounds} rounds."
    )


def one_step(name: str, path: str, tokens: int) -> Callable[[], object]:
    model, latent = ModelFile(path).load(), latent_of(name, tokens)
    return lambda: sample(model, latent, 1)
