"""Tells ComfyUI's memory planning what a method will hold, and chooses where to hold it."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import comfy.memory_management
import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor
from comfy.samplers import CFGGuider

from ..models.family import Family
from .remote import remote_of

# A cache may take this share of the memory that sampling leaves. Up to here, streaming the
# weights that it displaces copies less than moving it to the CPU and back on every step would.
LARGEST_SHARE = 0.5

LatentShapes = Sequence[Sequence[int]]  # several where audio is packed with video


@dataclass(frozen=True)
class MemoryPlan:
    cache_device: str  # never "auto"
    cache_bytes: int
    reserved_bytes: int  # on the sampling device


def plan_memory(
    tensors: int, cache_device: str, family: Family, guider: CFGGuider, shapes: LatentShapes
) -> MemoryPlan:
    """Plans for a cache that holds `tensors` tensors of the hidden state's size for each stream."""
    patcher, model = guider.model_patcher, guider.model_patcher.model
    dtype = cast(torch.dtype, patcher.get_model_object("manual_cast_dtype") or model.get_dtype())
    remote = remote_of(model)
    tokens = shapes[0][0] * _tokens(family, guider, shapes)
    one = tokens * family.width * dtype.itemsize // (len(remote.devices) if remote else 1)
    held = tensors * one
    if cache_device == "auto":
        spare = (
            comfy.model_management.get_total_memory(patcher.load_device)
            - comfy.model_management.extra_reserved_memory()
            - model.memory_required(list(shapes[0]))
        )
        cache_device = "default" if held <= LARGEST_SHARE * spare else "cpu"
    to_work_in = one
    return MemoryPlan(cache_device, held, to_work_in + (0 if cache_device == "cpu" else held))


def reserve(
    amount: int,
    executor: WrapperExecutor,
    patcher: ModelPatcher,
    noise_shape: Sequence[int],
    *args: object,
    **kwargs: object,
) -> object:
    """Makes ComfyUI leave `amount` more bytes free, by enlarging the batch that it plans for."""
    batch, *rest = noise_shape
    none, one = (patcher.model.memory_required([size, *rest]) for size in (0, 1))
    grown = [batch + amount / (one - none), *rest] if one > none else noise_shape
    return executor(patcher, grown, *args, **kwargs)


def is_out_of_memory(error: Exception) -> bool:
    """ComfyUI also knows the driver's own error, in all but its older versions."""
    is_oom = getattr(comfy.model_management, "is_oom", None)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(is_oom and is_oom(error))


def free_sampling_memory() -> None:
    """Frees what ComfyUI frees only once the sampler's node has returned, for a VAE to use."""
    if prefetching := sys.modules.get("comfy.model_prefetch"):  # Older versions have none.
        prefetching.cleanup_prefetch_queues()  # A prefetch may still be using the cast buffers.
    comfy.model_management.reset_cast_buffers()
    if comfy.memory_management.aimdo_enabled:
        sys.modules["comfy_aimdo.model_vbar"].vbars_reset_watermark_limits()


def _tokens(family: Family, guider: CFGGuider, shapes: LatentShapes) -> int:
    """Counts one sample's tokens, summed over the conditionings that run."""
    is_unguided = getattr(guider, "cfg", None) == 1 and not hasattr(guider, "cfg1")
    return sum(
        family.token_count(shapes, cond)
        for name, conds in guider.conds.items()
        if not (is_unguided and name == "negative")
        for cond in conds or ()
    )
