"""Tensors that stay the same from call to call, such as conditioning, travel only once."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

MOST_CONSTANTS = 64


def compact(tree: object) -> Any:
    """Copies each tensor to the CPU, leaving behind any larger storage that it is a view of."""
    return to_device(tree, "cpu", copy=True, memory_format=torch.contiguous_format)


def to_device(tree: object, device: torch.device | str, **options: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, **options), tree)


@dataclass(frozen=True)
class Constant:
    """Stands for a tensor that the workers hold already."""

    digest: bytes


class SentConstants:
    """Tracks the tensors that workers hold, by content, since ComfyUI rebuilds them each step."""

    def __init__(self) -> None:
        self._held: dict[Constant, None] = {}  # least recently used first

    def swap_out(self, tree: object) -> tuple[Any, dict[Constant, torch.Tensor | None]]:
        """Replaces each tensor by a Constant. Also returns those to add, or with None to drop."""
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
