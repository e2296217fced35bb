"""Messages on a pipe. Both ends are our own processes, so they may be pickles."""

import hashlib
import io
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch.utils._pytree import tree_map_only

LENGTH_BYTES = 8
MOST_CONSTANTS = 64


def encode(message: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(message, buffer)
    return buffer.getvalue()


def decode(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def write_frame(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(LENGTH_BYTES, "little"))
    pipe.write(data)
    pipe.flush()


def read_frame(pipe: IO[bytes]) -> bytes | None:
    """None once the other end has gone."""
    size = int.from_bytes(pipe.read(LENGTH_BYTES), "little")
    data = pipe.read(size)
    return data if size and len(data) == size else None


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """On the CPU, and without the rest of a storage that it may be a view of."""
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class Constant:
    """Stands for a tensor that the workers hold already."""

    digest: bytes


class SentConstants:
    """What a group of workers holds. It goes by content: ComfyUI rebuilds its tensors each step."""

    def __init__(self) -> None:
        self._held: dict[Constant, None] = {}  # least recently used first

    def swap_out(self, tree: Any) -> tuple[Any, dict[Constant, torch.Tensor | None]]:
        """`tree` with constants for tensors, and those that the workers must add or (None) drop."""
        changes: dict[Constant, torch.Tensor | None] = {}
        used = set()

        def swap(tensor: torch.Tensor) -> Constant:
            tensor = compact(tensor)
            digest = hashlib.sha256(f"{tensor.dtype}{tensor.shape}".encode())
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
            constant = Constant(digest.digest())
            if constant not in self._held:
                changes[constant] = tensor
            self._held[constant] = self._held.pop(constant, None)
            used.add(constant)
            return constant

        swapped = tree_map_only(torch.Tensor, swap, tree)
        for stale in set(list(self._held)[:-MOST_CONSTANTS]) - used:
            changes[stale] = self._held.pop(stale)
        return swapped, changes
