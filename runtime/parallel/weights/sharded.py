"""Each rank keeps its share of the linear layers, and gathers a block's ahead of their use.

It is FSDP's scheme (Zhao et al., arXiv:2304.11277) on DTensor. A block is one run of bytes, of
which each of N ranks keeps 1/N, and its weights are views of what was gathered. Unlike
`fully_shard`, that serves every dtype and quantisation, and copies no gathered block.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import comfy.model_management
import torch
import torch.distributed as dist
from comfy.model_patcher import ModelPatcher
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard
from torch.nn import Module, ModuleList, Parameter

from ...devices import has_nccl
from ...models.twins import linear_layers
from .files import inner_tensors, loaded_bytes, settle, unmap
from .replicated import ReplicatedWeights

ALIGNMENT = 256  # bytes, which every CUDA kernel accepts
# A module under this share of a block's size is not worth an exchange, so every rank keeps it.
LEAST_SHARE = 0.05


def units_of(network: Module, path: str = "") -> Iterator[tuple[str, Module]]:
    """Yields the units, or modules gathered whole: each entry of a list, and each other child."""
    for name, child in network.named_children():
        has_lists = any(isinstance(each, ModuleList) for each in child.modules())
        if has_lists and not isinstance(network, ModuleList):
            yield from units_of(child, f"{path}{name}.")
        else:
            yield f"{path}{name}", child


def unit_bytes(unit: Module) -> int:
    return sum(loaded_bytes(layer.weight) for layer in linear_layers(unit).values())


@dataclass(frozen=True)
class PackedWeight:
    """Where a layer's weight lies in its unit's bytes."""

    layer: Module
    places: dict[str, tuple[slice, torch.dtype, torch.Size]]  # as `inner_tensors` names them
    assemble: Callable[[dict[str, torch.Tensor]], torch.Tensor] | None  # a quantised one

    def view(self, gathered: torch.Tensor) -> torch.Tensor:
        parts = {
            n: gathered[at].view(dtype).view(shape) for n, (at, dtype, shape) in self.places.items()
        }
        return self.assemble(parts) if self.assemble else parts[""]


class Unit:
    def __init__(self, layers: list[Any], rank: int, ranks: int, device: torch.device) -> None:
        """Takes the weights out of the layers. It reads only this rank's bytes of them."""
        self.weights, end = [], 0
        self._absent = Parameter(torch.empty(0), requires_grad=False)  # older ComfyUI fails on None
        for layer in layers:
            places = {}
            for name, tensor in inner_tensors(layer.weight).items():
                places[name] = slice(end, end + tensor.nbytes), tensor.dtype, tensor.shape
                end += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
            self.weights.append(PackedWeight(layer, places, _assembler(layer.weight)))
        length = -(-end // (ranks * ALIGNMENT)) * ALIGNMENT
        self.share, start = torch.empty(length, dtype=torch.uint8, device=device), rank * length
        for layer, packed in zip(layers, self.weights, strict=True):
            for name, tensor in inner_tensors(layer.weight).items():
                at = packed.places[name][0]
                first, last = max(at.start, start), min(at.stop, start + length)
                if first < last:
                    own = tensor.reshape(-1).view(torch.uint8)[first - at.start : last - at.start]
                    self.share[first - start : last - start] = own
            unmap(layer.weight)
        self.attach(None)

    def attach(self, gathered: torch.Tensor | None) -> None:
        for packed in self.weights:
            view: Any = self._absent if gathered is None else packed.view(gathered)
            packed.layer._parameters["weight"] = view


def _assembler(weight: Any) -> Callable[[dict[str, torch.Tensor]], torch.Tensor] | None:
    if not hasattr(weight, "__tensor_flatten__"):
        return None
    kind, about = type(weight), (weight.__tensor_flatten__()[1], weight.shape, weight.stride())
    return lambda parts: kind.__tensor_unflatten__(parts, *about)


def _once_done(work: Any, result: torch.Tensor) -> torch.Tensor:
    work.wait()
    return result


class ShardedWeights(ReplicatedWeights):
    """At most two units are whole at a time: the one in use, and the next block."""

    def __init__(self, patcher: ModelPatcher, group: dist.ProcessGroup, reserve: float) -> None:
        device, network = patcher.load_device, patcher.model.diffusion_model
        self._mesh, self._device = DeviceMesh.from_group(group, device.type), device
        self._group, self._is_through_ram = group, device.type == "cuda" and not has_nccl()
        self._units: dict[int, Unit] = {}  # by the id of its module
        self._in_use: Unit | None = None
        self._expected: Unit | None = None
        self._ahead: tuple[Unit, Callable[[], torch.Tensor]] | None = None
        sizes = {path: unit_bytes(module) for path, module in units_of(network)}
        self._workspace = 2 * max(sizes.values())
        for path, module in units_of(network):
            if sizes[path] < LEAST_SHARE * max(sizes.values()):
                continue
            layers = linear_layers(module)
            for name in layers:
                key = ".".join(filter(None, ("diffusion_model", path, name, "weight")))
                settle(patcher, key, device)
            home = device if self._has_room(sizes[path], reserve) else torch.device("cpu")
            unit = Unit(list(layers.values()), group.rank(), group.size(), home)
            self._units[id(module)] = unit
            for layer in layers.values():
                layer.register_forward_pre_hook(partial(self._use, unit))
        patcher.size = 0  # to be counted again
        super().__init__(patcher)
        patcher.patch_model(device)

    def _has_room(self, size: int, reserve: float) -> bool:
        management = comfy.model_management
        needed = max(
            management.minimum_inference_memory(), reserve + management.extra_reserved_memory()
        )
        return bool(management.get_free_memory(self._device) > size + needed + self._workspace)

    @property
    def size(self) -> int:
        return super().size + sum(unit.share.nbytes for unit in self._units.values())

    @property
    def on_device(self) -> int:
        shares = (unit.share for unit in self._units.values())
        return super().size + sum(share.nbytes for share in shares if share.device == self._device)

    def load(self, reserve: float) -> None:
        for unit in self._units.values():
            if unit.share.device != self._device and self._has_room(unit.share.nbytes, reserve):
                unit.share = unit.share.to(self._device)
            elif not self._has_room(0, reserve):
                unit.share = unit.share.cpu()

    def offload(self, amount: float) -> bool:
        shares = [unit for unit in self._units.values() if not unit.share.is_cpu]
        if amount > sum(unit.share.nbytes for unit in shares):
            return False
        while amount > 0:
            unit = shares.pop()
            unit.share, amount = unit.share.cpu(), amount - unit.share.nbytes
        return True

    def expect(self, block: Module | None) -> None:
        self._expected = self._units.get(id(block))

    def _use(self, unit: Unit, layer: Module, args: object) -> None:
        if unit is not self._in_use:
            self._release()
            if self._ahead and self._ahead[0] is unit:
                (_, arriving), self._ahead = self._ahead, None
            else:
                arriving = self._gather(unit)
            with self.timing():
                unit.attach(arriving())
            self._in_use = unit
        if self._expected:
            self._ahead, self._expected = (self._expected, self._gather(self._expected)), None

    def _gather(self, unit: Unit) -> Callable[[], torch.Tensor]:
        """Starts gathering a unit's bytes, and returns a function that waits for them."""
        share = unit.share.to(self._device)
        if self._is_through_ram:  # gloo crashes on DTensor's gather of CUDA tensors
            whole = share.new_empty(self._group.size(), len(share))
            work = dist.all_gather(list(whole), share, self._group, async_op=True)
            return partial(_once_done, work, whole.flatten())
        with torch.inference_mode(False), torch.no_grad():  # in inference mode, DTensor waits
            sharded = DTensor.from_local(share, self._mesh, [Shard(0)], run_check=False)
            arriving = sharded.redistribute(placements=[Replicate()], async_op=True).to_local()
        return getattr(arriving, "wait", lambda: arriving)

    def _release(self) -> None:
        if self._in_use:
            self._in_use.attach(None)
        self._in_use = None

    def end_call(self) -> None:
        self._release()
