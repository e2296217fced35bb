"""A model that a worker has open. Any change of patches or of placement starts from its file."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import comfy.lora
import comfy.model_management
import comfy.utils
import psutil
import torch
from comfy.model_patcher import ModelPatcher

from ...options import Options
from ..messages import Memory, ModelDescription
from ..weights.files import WANTED_DTYPE, ModelFile, loaded_bytes
from ..weights.replicated import ReplicatedWeights
from ..weights.sharded import unit_bytes, units_of

MADE_BY_HOST = ("custom_operations", "latent_format")  # a config's fields that may hold code


@dataclass
class OpenModel:
    file: ModelFile
    patches: Options = field(default_factory=dict)
    compute_dtype: torch.dtype | None = None
    weights: ReplicatedWeights | None = None
    shapes: dict[str, torch.Size] = field(default_factory=dict)
    size: int = 0
    load_again: Callable[[], object] | None = None  # as the host last asked

    def description(self, device: torch.device) -> ModelDescription:
        model, management = self.file.mapped().model, comfy.model_management
        parameters, layers = list(model.parameters()), list(model.modules())
        self.size = sum(map(loaded_bytes, parameters))
        formats = {getattr(layer, "quant_format", None) for layer in layers}
        formats |= {"GGUF" for layer in layers if getattr(layer, "gguf_type", None)}
        possible = {
            torch.float32: True,
            torch.bfloat16: management.should_use_bf16(device),
            torch.float16: management.should_use_fp16(device, prioritize_performance=False),
        }
        return ModelDescription(
            config_class=type(model.model_config),
            config_fields={
                k: v for k, v in vars(model.model_config).items() if k not in MADE_BY_HOST
            },
            size=self.size,
            converted_size=sum(loaded_bytes(p) for p in parameters if hasattr(p, WANTED_DTYPE)),
            block_size=max(unit_bytes(unit) for _, unit in units_of(model.diffusion_model)),
            quantisations=frozenset(filter(None, formats)),
            weight_dtype=model.get_dtype(),
            compute_dtype=model.manual_cast_dtype or model.get_dtype(),
            possible_dtypes=frozenset(dtype for dtype, works in possible.items() if works),
        )

    def patcher(self) -> ModelPatcher:
        patcher = self.file.mapped()
        patcher.patches = dict(self.patches)
        if self.compute_dtype is not None:
            patcher.set_model_compute_dtype(self.compute_dtype)
        self.shapes = widened_shapes(patcher)
        return patcher

    def unload(self) -> None:
        if self.weights:
            self.weights.close()
            self.weights = None
            gc.collect()  # its hooks and layers refer to each other


def widened_shapes(patcher: ModelPatcher) -> dict[str, torch.Size]:
    """Returns the shapes of weights that a patch enlarges, as FLUX's Depth LoRA does `img_in`."""
    shapes = {}
    for key, patches in patcher.patches.items():
        weight = comfy.utils.get_attr(patcher.model, key)
        if (shape := torch.Size(comfy.lora.calculate_shape(patches, weight, key))) != weight.shape:
            shapes[key] = shape
    return shapes


def memory(device: torch.device) -> Memory:
    vram = comfy.model_management.maximum_vram_for_weights(device)
    free = min([psutil.virtual_memory().available, *_left_in_container()])
    return Memory(free, None if device.type == "cpu" else int(vram))


def _left_in_container() -> list[int]:
    """Returns the bytes left under the container's memory limit, or nothing if there is none."""
    folder = Path("/sys/fs/cgroup")
    try:
        used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return [int((folder / "memory.max").read_text()) - int(used["anon"])]
    except (OSError, ValueError):  # no container, or no limit
        return []
