"""The devices that a loader's `devices` names."""

import os
import re

import comfy.model_management
import torch

from ..cluster import CPU, wanted_devices
from ..devices import with_its_siblings

DEFAULT_TIMEOUT = 900
RAY_GPU, RAY_CPU = "ray:gpu", "ray:cpu"  # one each, but a lone RAY_GPU is every GPU of the cluster
WITHOUT_NCCL = (
    "This torch has no NCCL, as on Windows, so the GPUs exchange tokens through RAM. That is "
    "several times slower than NCCL, and pays only on long videos. Above cfg 1, cfg_parallel "
    "exchanges nothing."
)
AUTO_WITHOUT_NCCL = (
    "this torch has no NCCL, as on Windows. Above cfg 1, turn on cfg_parallel, which needs none. "
    "Or list the GPUs in devices to share each step through RAM, which pays only on long videos."
)


def gpu_count() -> int:
    """Counts only CUDA devices, since workers run on no other kind of GPU."""
    device = comfy.model_management.get_torch_device()
    return len(with_its_siblings(device)) if device.type == "cuda" else 0


def _hidden(gpus: int) -> str:
    """On Windows, newer ComfyUI sets this variable to the first GPU unless it is told otherwise."""
    if not gpus or "CUDA_VISIBLE_DEVICES" not in os.environ:
        return ""
    return (
        " If this machine has more GPUs, they are hidden: start ComfyUI with --cuda-device all, "
        "or list them in CUDA_VISIBLE_DEVICES."
    )


def is_on_ray(devices: tuple[str, ...]) -> bool:
    return devices[0] in (RAY_GPU, RAY_CPU)


def choose_devices(text: str, gpus: int, worthwhile: bool) -> tuple[tuple[str, ...], str]:
    """Returns the devices, or none and why. "auto" takes several GPUs only if `worthwhile`."""
    if text.strip().lower() == "auto":
        if gpus < 2 or not worthwhile:
            return (
                (),
                f"there is only one device.{_hidden(gpus)}" if gpus < 2 else AUTO_WITHOUT_NCCL,
            )
        return tuple(f"cuda:{i}" for i in range(gpus)), ""
    if text.strip().lower().startswith("ray"):
        wanted = wanted_devices(text)
        return (RAY_CPU if wanted.kind == CPU else RAY_GPU,) * (wanted.count or 1), ""
    names = [name.strip().lower() for name in text.strip().removesuffix(",").split(",")]
    for name in names:
        match = re.fullmatch(r"cpu|cuda:([0-9]+)", name)
        if match is None:
            raise ValueError(
                f"devices holds {name!r}, which is not a device. Write 'auto', or a list such as "
                "'cuda:0,cuda:1' or 'cpu,cpu', or 'ray' for a cluster."
            )
        if match[1] and int(match[1]) >= gpus:
            seen = f"ComfyUI sees {gpus} CUDA devices.{_hidden(gpus)}"
            raise ValueError(f"devices holds {name!r}, but {seen}")
    if len(names) < 2:
        raise ValueError(f"devices names only {names[0]!r}. List two or more, or write 'auto'.")
    if len({torch.device(name).type for name in names}) > 1:
        raise ValueError(f"devices mixes the CPU and GPUs ({text}). Use one kind.")
    return tuple(names), ""
