"""Tells ComfyUI's memory planning what a block cache will hold, and chooses where to hold it."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import comfy.model_management
from torch.utils._pytree import tree_leaves

from ...cache_backends.cache_dit import CacheDiTConfig
from ...cache_backends.coefficients import Signal
from .families.base import Family
from .parallel.remote import remote_of
from .spans import BlockCacheConfig

# Of the memory that sampling leaves. Up to here, streaming the weights that the cache displaces
# copies less than moving the cache to the CPU and back on every step would.
LARGEST_SHARE = 0.5
# Conditioning that some model appends to its tokens.
LATENTS_AS_TOKENS = (
    "reference_latents",
    "context_latents",
    "pose_video_latent",
    "reference_motion",
)


@dataclass(frozen=True)
class Room:
    cache_device: str  # never "auto"
    cache_bytes: int
    reserved_bytes: int  # on the sampling device


def room_for(
    config: BlockCacheConfig, family: Family, guider: Any, latent_shapes: list[Any]
) -> Room:
    patcher, model = guider.model_patcher, guider.model_patcher.model
    dtype = patcher.get_model_object("manual_cast_dtype") or model.get_dtype()
    remote = remote_of(model)
    tokens = latent_shapes[0][0] * _tokens(family, guider, latent_shapes)
    one = tokens * _width(family) * dtype.itemsize // (len(remote.pool.devices) if remote else 1)
    held, device = _tensors_held(config, family) * one, config.cache_device
    if device == "auto":
        spare = (
            comfy.model_management.get_total_memory(patcher.load_device)
            - comfy.model_management.extra_reserved_memory()
            - model.memory_required(list(latent_shapes[0]))
        )
        fits = held <= LARGEST_SHARE * spare
        device = "default" if fits else "cpu"
    return Room(device, held, one if device == "cpu" else held + one)  # one more to work in


def reserve(
    amount: int, executor: Any, patcher: Any, noise_shape: Any, *args: Any, **kwargs: Any
) -> Any:
    """A PREPARE_SAMPLING wrapper. ComfyUI plans by the latent's shape, so the batch grows."""
    batch, *rest = noise_shape
    none, one = (patcher.model.memory_required([size, *rest]) for size in (0, 1))
    grown = [batch + amount / (one - none), *rest] if one > none else noise_shape
    return executor(patcher, grown, *args, **kwargs)


def _tensors_held(config: BlockCacheConfig, family: Family) -> int:
    if isinstance(config, CacheDiTConfig):
        forecasting = {"taylorseer": config.taylorseer_order, "foca": 3, "dmd": 9}
        return 2 + forecasting.get(config.calibrator, 0)
    return 1 + (family.default_signal in (Signal.MODULATED_INPUT, Signal.BLOCK_INPUT))


def _tokens(family: Family, guider: Any, latent_shapes: list[Any]) -> int:
    """Of one sample, summed over the conditionings that run."""
    patch = getattr(family.network, "patch_size", 1)
    area = patch**2 if isinstance(patch, int) else math.prod(patch)
    unguided = getattr(guider, "cfg", None) == 1 and not hasattr(guider, "cfg1")
    total = 0
    for name, conds in guider.conds.items():
        for cond in () if unguided and name == "negative" else conds or ():
            extras = tree_leaves([cond.get(name) for name in LATENTS_AS_TOKENS])
            shapes = [*latent_shapes, *(extra.shape for extra in extras if extra is not None)]
            total += sum(math.prod(shape[2:]) for shape in shapes) // area
            total += 0 if cond.get("cross_attn") is None else cond["cross_attn"].shape[1]
    return total


def _width(family: Family) -> int:
    """The input size that most of a block's weights have."""
    weights: Counter[int] = Counter()
    for layer in family.first_block.modules():
        if hasattr(layer, "in_features"):
            weights[layer.in_features] += layer.in_features * layer.out_features
    return max(weights, key=weights.__getitem__, default=0)
