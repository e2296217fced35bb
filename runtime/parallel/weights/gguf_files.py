"""GGUF files. The blocks' linear layers stay quantised, and are expanded for each use."""

import math
import warnings
from pathlib import Path
from typing import Any, NoReturn

import comfy.lora
import comfy.model_management
import comfy.ops
import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher
from torch.nn import Parameter

from ...libraries import GGUF, GGUF_KERNELS
from ...options import Options

NODE = "Sequence-Parallel Loader, for a GGUF file,"
STORED = "slipstream_gguf"  # on a stand-in tensor: the bytes and their type


def is_gguf(path: str) -> bool:
    return path.lower().endswith(".gguf")


def load(path: str, options: Options) -> ModelPatcher:
    """Loads a GGUF file. ComfyUI's own loader detects the model from stand-ins of its weights."""
    weights, metadata = _read(path)
    waiting = {name: weight for name, weight in weights.items() if hasattr(weight, STORED)}
    options = options | {"custom_operations": Operations}
    plain = comfy.sd.load_diffusion_model_state_dict(
        weights, options, metadata=metadata, disable_dynamic=True
    )
    if plain is None:
        raise ValueError(f"{Path(path).name} holds no diffusion model that this ComfyUI knows.")
    for name, weight in waiting.items():
        if hasattr(weight, STORED):
            raise ValueError(
                f"{Path(path).name} has a quantised {name}, which is no linear layer of this "
                "model as ComfyUI names them. Use a GGUF file that was made for ComfyUI."
            )
    return GgufPatcher(plain.model, plain.load_device, plain.offload_device)


def _read(path: str) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    gguf, kernels = GGUF.load(NODE), GGUF_KERNELS.load(NODE)
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError) as error:
        raise ValueError(
            f"{Path(path).name} is no whole GGUF file ({error}). Download it again."
        ) from error
    weights = {}
    for tensor in reader.tensors:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the mapping is read-only
            data, kind = torch.from_numpy(tensor.data), tensor.tensor_type
        stored_shape = tuple(map(int, reversed(tensor.shape)))
        # ComfyUI-GGUF's converter notes here the shape of a tensor that it had to reshape.
        noted = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shape = tuple(noted.contents()) if noted else stored_shape
        is_in_a_block = any(word.isdigit() for word in tensor.name.split(".")[:-2])
        if kind.name == "BF16":
            data = data.view(torch.bfloat16)
        if data.dtype != torch.uint8:
            weights[tensor.name] = data.view(shape)
        elif kind not in kernels.SUPPORTED_GGUF_QUANT_TYPES:
            known = ", ".join(each.name for each in kernels.SUPPORTED_GGUF_QUANT_TYPES)
            raise ValueError(f"{Path(path).name} is quantised as {kind.name}. These work: {known}.")
        elif is_in_a_block and len(shape) == 2 and shape == stored_shape:
            weights[tensor.name] = torch.tensor(math.nan, dtype=torch.bfloat16).expand(shape)
            setattr(weights[tensor.name], STORED, (data, kind))
        else:  # ComfyUI reads the shapes of the few layers outside the blocks
            weights[tensor.name] = _expanded(data, kind).view(shape)
    text = gguf.GGUFValueType.STRING
    return weights, {name: f.contents() for name, f in reader.fields.items() if f.types == [text]}


def _expanded(data: torch.Tensor, kind: object) -> torch.Tensor:
    from diffusers.quantizers.gguf.utils import GGUFParameter, dequantize_gguf_tensor

    return dequantize_gguf_tensor(GGUFParameter(data, quant_type=kind))


class Operations(comfy.ops.manual_cast):
    class Linear(comfy.ops.manual_cast.Linear):
        gguf_type: object = None
        patches: tuple[object, ...] = ()

        def _load_from_state_dict(self, weights: Options, prefix: str, *args: Any) -> None:
            key = f"{prefix}weight"
            if stored := key in weights and weights[key].__dict__.pop(STORED, None):
                self.weight, self.gguf_type = Parameter(stored[0], requires_grad=False), stored[1]
                weights = {**weights, key: self.weight}  # torch does not copy a tensor onto itself
            torch.nn.Module._load_from_state_dict(self, weights, prefix, *args)

        def forward_comfy_cast_weights(self, x: torch.Tensor) -> torch.Tensor:
            if self.gguf_type is None:
                return super().forward_comfy_cast_weights(x)
            weight = _expanded(self.weight.to(x.device), self.gguf_type).to(x.dtype)
            weight = comfy.lora.calculate_weight(self.patches, weight, "a GGUF layer", x.dtype)
            bias = None if self.bias is None else self.bias.to(x, copy=True)
            for patch in self.bias_function:  # where ComfyUI has offloaded the layer
                bias = patch(bias)
            return torch.nn.functional.linear(x, weight, bias)


class GgufPatcher(ModelPatcher):
    """A LoRA cannot be merged into quantised bytes, so its layer adds it at each use."""

    def load(self, *args: Any, **kwargs: Any) -> None:
        for path, layer in self.model.named_modules():
            if getattr(layer, "gguf_type", None) and layer.weight.numel():  # else it is sharded
                layer.patches = tuple(self.patches.get(f"{path}.weight", ()))
        super().load(*args, **kwargs)

    def patch_weight_to_device(self, key: str, *args: Any, **kwargs: Any) -> object:
        path, _, name = key.rpartition(".")
        layer = self.model.get_submodule(path) if key in self.patches else None
        if name == "weight" and layer is not None and getattr(layer, "gguf_type", None):
            layer.patches = tuple(self.patches[key])
            return layer.weight
        return super().patch_weight_to_device(key, *args, **kwargs)

    def pin_weight_to_device(self, key: str) -> None:
        """Does nothing, because CUDA cannot pin a file that is mapped read-only."""

    def patch_hook_weight_to_device(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "A hook LoRA cannot change a GGUF file's weights. Use a plain LoRA loader."
        )

    def get_key_patches(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("A GGUF file's weights cannot be merged. Merge the unquantised models.")

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("A GGUF model cannot be saved as a checkpoint. Remove the save node.")
