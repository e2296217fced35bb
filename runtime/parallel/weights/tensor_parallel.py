"""Each rank keeps some of the heads and of the MLPs' width (Megatron-LM, Shoeybi et al., 2019).

An attention or MLP is y = B g(A x), where g treats each head or channel by itself. Rank i keeps
rows A_i and the matching columns B_i, and one all-reduce gives y = sum_i B_i g(A_i x).

torch's `ColwiseParallel` would not do: it cuts a fused q, k and v in the wrong places, and does
not take ComfyUI's quantised layers.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from comfy.model_patcher import ModelPatcher
from torch.nn import Module, Parameter

from ...models.shard_plan import LayerPair, ShardPlan
from ...models.twins import modules_at, named_arguments
from ...options import Options
from .files import inner_tensors, settle, unmap
from .replicated import ReplicatedWeights

QUANTISATIONS = frozenset({"float8_e4m3fn", "float8_e5m2"})  # one scale serves a whole weight
MLP_STEP = 16  # fp8 kernels need widths that are multiples of this


class DividedWeights(ReplicatedWeights):
    def __init__(self, patcher: ModelPatcher, plan: ShardPlan, group: dist.ProcessGroup) -> None:
        self.patcher, self._group = patcher, group
        self._paths = {module: path for path, module in patcher.model.named_modules()}
        for path, pair in plan.layer_pairs.items():
            for module in modules_at(patcher.model.diffusion_model, path):
                self._divide(module, pair)
        patcher.size = 0  # to be counted again
        super().__init__(patcher)

    def _divide(self, module: Module, pair: LayerPair) -> None:
        first, second, norms = (_named(module, n) for n in (pair.first, pair.second, pair.norms))
        inner = next(iter(second.values())).in_features
        rank, ranks = self._group.rank(), self._group.size()
        steps = inner // MLP_STEP if inner % MLP_STEP == 0 and inner >= MLP_STEP * ranks else inner
        count = min((getattr(module, name) for name in pair.heads), default=steps)
        own = slice(count * rank // ranks, count * (rank + 1) // ranks)
        fused = pair.fused(module) if pair.fused else {}
        for name, layer in (first | norms).items():
            width = layer.weight.shape[0]
            equal = [inner] * (width // inner) if width % inner == 0 else [width]
            runs = _runs(fused.get(name, equal), own, count)
            for attribute in ("weight", "bias"):
                self._keep(layer, attribute, 0, runs)
        for name, layer in second.items():
            self._keep(layer, "weight", 1, _runs(fused.get(name, [inner]), own, count))
            if rank and layer.bias is not None:  # the sum must count it once
                self.patcher.patches.pop(f"{self._paths[layer]}.bias", None)
                layer.bias = None
            layer.register_forward_hook(lambda layer, args, result: self._summed(result))
        for norm in norms.values():
            norm.register_forward_hook(partial(self._over_all_heads, norm.normalized_shape[0]))
            norm.normalized_shape = tuple(norm.weight.shape)
        for name in (*pair.heads, *pair.widths):
            setattr(module, name, getattr(module, name) * (own.stop - own.start) // count)
        if pair.head_inputs:
            cut = partial(_with_own_heads, pair, own, count)
            module.register_forward_pre_hook(cut, with_kwargs=True)

    def _keep(self, layer: Module, name: str, axis: int, runs: list[slice]) -> None:
        if getattr(layer, name, None) is None:
            return
        settle(self.patcher, f"{self._paths[layer]}.{name}", self.patcher.load_device)
        whole = getattr(layer, name)
        values = next(iter(inner_tensors(whole).values()))
        pieces = [values.narrow(axis, run.start, run.stop - run.start) for run in runs]
        own = torch.cat([piece.cpu().view(torch.uint8) for piece in pieces], axis)
        own = own.view(values.dtype)
        if values is not whole:
            parameters = replace(whole._params, orig_shape=tuple(own.shape))
            own = type(whole)(own, whole._layout_cls, parameters)
        unmap(values)
        setattr(layer, name, Parameter(own, requires_grad=False))

    def _summed(self, partial_result: torch.Tensor) -> torch.Tensor:
        with self.timing():
            total = partial_result.contiguous()
            dist.all_reduce(total, group=self._group)
        return total

    def _over_all_heads(
        self, width: int, norm: Any, args: tuple[torch.Tensor], result: torch.Tensor
    ) -> torch.Tensor:
        """Turns an RMS norm over this rank's channels into one over all."""
        (x,) = args
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square()
        own, eps = squares / x.shape[-1], norm.eps or torch.finfo(x.dtype).eps
        return result.mul_(((own + eps) / (self._summed(squares) / width + eps)).sqrt())


def _named(module: Module, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: layer for name in names for layer in modules_at(module, name)}


def _runs(sizes: list[int], own: slice, count: int) -> list[slice]:
    """Cuts each of the fused parts `sizes` in `count` pieces, and returns where the `own` lie."""
    if any(size % count for size in sizes):
        raise ValueError(
            f"tensor_parallel cannot divide layers of width {sizes} in {count} pieces."
        )
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    return [
        slice(start + size // count * own.start, start + size // count * own.stop)
        for start, size in zip(starts, sizes, strict=True)
    ]


def _with_own_heads(
    pair: LayerPair,
    own: slice,
    count: int,
    module: Module,
    args: tuple[object, ...],
    kwargs: Options,
) -> tuple[tuple[object, ...], Options]:
    given = named_arguments(module, args, kwargs)
    for name, cut in pair.head_inputs.items():
        if given.get(name) is not None:
            given[name] = cut(given[name], own, count)
    return (), given
