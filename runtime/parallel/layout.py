"""Which devices work on a sample, and how they divide it."""

import math
import re
import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist

LAYOUTS = ("auto", "ulysses", "ring", "hybrid")
WITHOUT_NCCL = (
    "Sequence parallelism across GPUs needs NCCL, which this torch lacks, as every Windows build "
    "does. Run ComfyUI under WSL2 or Linux, or use one GPU with a cache."
)


@dataclass(frozen=True)
class Layout:
    """`lanes` groups of ranks, each with its own conditioning, split `ulysses` x `ring` ways."""

    lanes: int
    ulysses: int
    ring: int

    @property
    def lane_size(self) -> int:
        return self.ulysses * self.ring

    def ranks(self, lane: int) -> range:
        return range(lane * self.lane_size, (lane + 1) * self.lane_size)

    def __str__(self) -> str:
        parts = {"CFG": self.lanes, "Ulysses": self.ulysses, "Ring": self.ring}
        return " x ".join(f"{name} {degree}" for name, degree in parts.items() if degree > 1)


def choose_layout(name: str, ranks: int, heads: int, lanes: int = 1) -> Layout:
    if ranks % lanes:
        raise ValueError(f"cfg_parallel needs an even number of devices, not {ranks}.")
    size = ranks // lanes
    if name == "auto":  # Ulysses moves less data, as far as the heads divide without padding
        ulysses = math.gcd(size, heads)
    elif name == "hybrid":
        splits = [degree for degree in range(2, size) if size % degree == 0]
        if not splits:
            raise ValueError(
                f"Layout 'hybrid' splits two ways, which {size} devices cannot. Use 'auto'."
            )
        ulysses = max(splits, key=lambda degree: (heads % degree == 0, degree))
    elif name in LAYOUTS:
        ulysses = size if name == "ulysses" else 1
    else:
        raise ValueError(f"layout must be one of {LAYOUTS}, not {name!r}.")
    return Layout(lanes, ulysses, size // ulysses)


def has_nccl() -> bool:
    return bool(dist.is_available() and dist.is_nccl_available())


def choose_devices(text: str, gpus: int, nccl: bool) -> tuple[tuple[str, ...], str]:
    """The devices that `text` names, or none and the reason for loading plainly."""
    if text.strip().lower() == "auto":
        if gpus < 2:
            return (), "there is only one device."
        return (tuple(f"cuda:{i}" for i in range(gpus)), "") if nccl else ((), WITHOUT_NCCL)
    names = [name.strip().lower() for name in text.split(",")]
    for name in names:
        match = re.fullmatch(r"cpu|cuda:([0-9]+)", name)
        if match is None:
            raise ValueError(
                f"devices holds {name!r}, which is not a device. Write 'auto', or a list such as "
                "'cuda:0,cuda:1' or 'cpu,cpu'."
            )
        if match[1] and int(match[1]) >= gpus:
            raise ValueError(f"devices holds {name!r}, but ComfyUI sees {gpus} CUDA devices.")
    if len(names) < 2:
        raise ValueError(f"devices names only {names[0]!r}. List two or more, or write 'auto'.")
    if len({torch.device(name).type for name in names}) > 1:
        raise ValueError(f"devices mixes the CPU and GPUs ({text}). Use one kind.")
    if names[0] != "cpu" and not nccl:
        raise ValueError(WITHOUT_NCCL)
    if sys.platform == "win32":  # its gloo cannot be held to loopback
        raise ValueError("CPU workers need Linux or macOS. Write 'auto', or run under WSL2.")
    return tuple(names), ""
