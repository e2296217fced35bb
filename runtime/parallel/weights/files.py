"""A model's file. Workers leave its weights memory-mapped, so that they share one copy in RAM."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.sd
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from ...options import Options
from . import gguf_files

WANTED_DTYPE = "slipstream_wanted_dtype"  # on a parameter that still has the file's


@dataclass(frozen=True)
class ModelFile:
    path: str
    options: Options = field(default_factory=dict)  # as Load Diffusion Model's

    def load(self) -> ModelPatcher:
        if gguf_files.is_gguf(self.path):
            return gguf_files.load(self.path, self.options)
        return comfy.sd.load_diffusion_model(self.path, model_options=self.options)

    def mapped(self) -> ModelPatcher:
        """Loads the model without reading a weight. Call `convert` on each parameter before use."""
        in_ram = replace(self, options=self.options | {"offload_device": torch.device("cpu")})
        with _AssignInsteadOfCopying():
            return in_ram.load()


@dataclass(frozen=True)
class VaeFile:
    path: str

    def load(self) -> comfy.sd.VAE:
        weights, metadata = comfy.utils.load_torch_file(self.path, return_metadata=True)
        vae = comfy.sd.VAE(weights, metadata=metadata)
        vae.throw_exception_if_invalid()
        return vae


class _AssignInsteadOfCopying(TorchFunctionMode):
    """Makes ComfyUI's loader point parameters at the mapped file, instead of copying from it."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func is torch.Tensor.copy_ and type(args[0]) is Parameter:
            parameter, source = args[:2]
            is_alike = (parameter.shape, parameter.device) == (source.shape, source.device)
            if is_alike and source.is_contiguous():
                if source.dtype != parameter.dtype:
                    setattr(parameter, WANTED_DTYPE, parameter.dtype)
                parameter.requires_grad_(False).data = source
                return parameter
        return func(*args, **(kwargs or {}))


def inner_tensors(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """Returns a quantised weight's values and scales by name, or a plain weight under ""."""
    if not hasattr(weight, "__tensor_flatten__"):
        return {"": weight}
    return {name: getattr(weight, name) for name in weight.__tensor_flatten__()[0]}


def loaded_bytes(weight: torch.Tensor) -> int:
    if hasattr(weight, WANTED_DTYPE):
        return int(weight.numel() * getattr(weight, WANTED_DTYPE).itemsize)
    return sum(tensor.nbytes for tensor in inner_tensors(weight).values())


def convert(parameter: torch.Tensor) -> None:
    """Converts a parameter that still has the file's dtype to the one that ComfyUI chose."""
    if dtype := vars(parameter).pop(WANTED_DTYPE, None):
        source = parameter.data
        parameter.data = source.to(dtype)
        unmap(source)


def settle(patcher: ModelPatcher, key: str, device: torch.device) -> None:
    """Converts a weight and merges its patches for good, exactly as ComfyUI does on loading."""
    weight = comfy.utils.get_attr(patcher.model, key)
    convert(weight)
    if key in patcher.patches:
        patcher.patch_weight_to_device(key, device_to=device)
        del patcher.patches[key]
        if patcher.backup.pop(key, None):
            unmap(weight)


def unmap(weight: torch.Tensor) -> None:
    """Stops counting a weight that is no longer needed against RAM. The file stays mapped."""
    for tensor in inner_tensors(weight).values():
        first = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        length = (tensor.data_ptr() + tensor.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
        if sys.platform == "linux" and tensor.is_cpu and tensor.is_contiguous() and length > 0:
            pages = ctypes.c_void_p(first), ctypes.c_size_t(length)
            ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED)
