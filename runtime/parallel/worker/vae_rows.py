"""A VAE of which each rank computes some rows. The result is that of the whole, with no seams.

Tensors are (batch, channels, [frames,] rows, columns). A convolution needs one row from each
neighbour, a group norm the sums of x and x^2 over all ranks, and attention all keys and values.
The scheme is xDiT's. Its `distvae` package adapts diffusers' classes only, and not ComfyUI's.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import comfy.ops
import torch
import torch.distributed as dist
from torch.nn import Conv2d, Conv3d, GroupNorm, Module

from ...models.twins import twin
from ...models.vaes import ATTENTION
from .collectives import all_gather, length_of, part

ROWS = -2
LEAST_ROWS = 2  # of the latent, on each rank: a boundary row needs its neighbour on either side


def own_rows(tensor: torch.Tensor, latent_rows: int, rank: int, ranks: int) -> torch.Tensor:
    rows, scale = part(latent_rows, rank, ranks), tensor.shape[ROWS] // latent_rows
    return tensor[..., rows.start * scale : rows.stop * scale, :]


class Rows:
    def __init__(self, group: dist.ProcessGroup, latent_rows: int) -> None:
        self._group, self._rank, self._ranks = group, group.rank(), group.size()
        self._rows = [length_of(part(latent_rows, r, self._ranks)) for r in range(self._ranks)]

    def twin_of(self, module: Any) -> Module:
        """Returns a twin of the module that takes and gives only this rank's rows."""
        changes: dict[str, object] = {}
        if isinstance(module, Conv2d | Conv3d) and module.kernel_size[ROWS] > 1:
            changes["_conv_forward"] = self._convolution(module)
        elif isinstance(module, GroupNorm):
            changes["forward"] = partial(self._group_norm, module)
        elif hasattr(module, ATTENTION):
            changes[ATTENTION] = self._attention
        children = {name: self.twin_of(child) for name, child in module.named_children()}
        return twin(module, children, **changes)

    def _convolution(self, layer: Any) -> Callable[..., torch.Tensor]:
        shape = (layer.kernel_size[ROWS], layer.stride[ROWS], layer.padding[ROWS])
        if shape == (3, 2, 0):
            return partial(self._halving, layer._conv_forward)
        assert shape == (3, 1, 1), f"A VAE's convolution has changed: {layer}"
        unpadded: Any = twin(layer, padding=(*layer.padding[:ROWS], 0, layer.padding[-1]))
        return partial(self._across_boundaries, layer._conv_forward, unpadded._conv_forward)

    def _from_all(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        return all_gather(self._group, tensor[None], [1] * self._ranks)

    def _across_boundaries(
        self, padded: Any, unpadded: Any, x: torch.Tensor, *args: object, **kwargs: object
    ) -> torch.Tensor:
        """Convolves own rows, then redoes the first and last once the neighbours' rows arrive."""
        edges = self._from_all(torch.stack([x[..., :1, :], x[..., -1:, :]]))
        result, edge = padded(x, *args, **kwargs), edges()
        if self._rank > 0:
            strip = torch.cat([edge[self._rank - 1, 1], x[..., :2, :]], ROWS)
            result[..., :1, :] = unpadded(strip, *args, **kwargs)
        if self._rank < self._ranks - 1:
            strip = torch.cat([x[..., -2:, :], edge[self._rank + 1, 0]], ROWS)
            result[..., -1:, :] = unpadded(strip, *args, **kwargs)
        return result

    def _halving(
        self, convolve: Any, x: torch.Tensor, *args: object, **kwargs: object
    ) -> torch.Tensor:
        """Convolves with stride 2, with the next rank's first row in place of the zero padding."""
        firsts = self._from_all(x[..., 0, :])()
        if self._rank < self._ranks - 1:
            x[..., -1, :] = firsts[self._rank + 1]
        return convolve(x, *args, **kwargs)

    def _group_norm(self, norm: GroupNorm, x: torch.Tensor) -> torch.Tensor:
        # Row by row and then in double precision: one long sum in fp32 would lose digits.
        rows = (
            x.sum(-1, dtype=torch.float32),
            torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32),
        )
        sums = torch.stack([rows[0].double(), rows[1].double().square()])
        sums = self._from_all(sums.reshape(2, len(x) * norm.num_groups, -1).sum(-1))().sum(0)
        channels = x.shape[1] // norm.num_groups
        count = channels * math.prod(x.shape[2:]) * sum(self._rows) / self._rows[self._rank]
        mean, square = (sums / count).repeat_interleave(channels, 1)
        mean, variance = mean.float(), (square - mean.square()).clamp(min=0).float()
        weight, bias = (each.to(mean).repeat(len(x)) for each in (norm.weight, norm.bias))
        flat = x.reshape(1, -1, *x.shape[2:])  # batch norm takes given statistics, in one pass
        normed = torch.nn.functional.batch_norm(flat, mean, variance, weight, bias, eps=norm.eps)
        return normed.reshape(x.shape)

    def _attention(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """Attends from own positions to all. q, k and v are (batch, channels, rows, columns)."""
        lengths = [rows * q.shape[ROWS] // self._rows[self._rank] for rows in self._rows]
        rows = all_gather(self._group, torch.stack([k, v]).permute(3, 4, 0, 1, 2), lengths)()
        keys, values = rows.flatten(0, 1).permute(1, 2, 0, 3)[:, :, None]
        queries = q.flatten(2).transpose(1, 2)[:, None].contiguous()
        result = comfy.ops.scaled_dot_product_attention(queries, keys, values)
        return result[:, 0].transpose(1, 2).reshape(q.shape)
