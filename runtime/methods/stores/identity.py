"""Knows a model by a few of its weights, which its file name, quantising and LoRAs leave alike."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from comfy.model_patcher import ModelPatcher

from ....cache_backends.deciding.learned import Weights
from ...blocks.remote import remote_of
from ...libraries import GGUF
from ...reporting.queue_clock import file_name

TENSORS, VALUES = 8, 32
LEAST_CORRELATION = 0.92  # Rounding to fp8 leaves over 0.995, and to GGUF's two bits about 0.95.


def weights_of(patcher: ModelPatcher) -> Weights:
    """Returns `VALUES` values from each of `TENSORS` matrices, each set scaled to 127."""
    if remote := remote_of(patcher.model):  # Only the workers have weights, so the file must do.
        with open(remote.path, "rb") as file:
            file.seek(file.seek(0, 2) // 2)
            return _standing_for(file.read(1 << 16))
    network, tensors = patcher.model.diffusion_model, {}
    if isinstance(network, torch.nn.Module):
        tensors = dict((*network.named_parameters(), *network.named_buffers()))
    names = sorted(name for name, tensor in tensors.items() if tensor.ndim > 1)
    # Scales and other helpers of a quantised file would shift the choice among the matrices.
    names = [name for name in names if name.endswith(".weight")] or names
    values: list[int] = []
    for index in np.linspace(0, len(names) - 1, TENSORS * bool(names)).round().astype(int):
        key = f"diffusion_model.{names[index]}"
        unpatched = patcher.backup.get(key)  # A LoRA is on it now.
        tensor = tensors[names[index]] if unpatched is None else unpatched.weight
        row = _merged(tensor, patcher.patches.get(key, ()))
        values += (127 * row / (np.abs(row).max() + 1e-30)).round().astype(int).tolist()
    if not any(values):  # As under TensorRT, torch sees no weights.
        names = [type(each).__name__ for each in (patcher.model, network)]
        return _standing_for(repr([*names, file_name(patcher)]).encode())
    return tuple(values)


def _standing_for(content: bytes) -> Weights:
    generator = np.random.default_rng(zlib.crc32(content))
    return tuple(generator.integers(-127, 128, TENSORS * VALUES).tolist())


def _merged(tensor: Any, patches: Sequence[Any]) -> np.ndarray:
    """A merge is a patch that holds the other model's weight, and then that one's own patches."""
    row = _first_values(tensor)
    for strength, patch, own_strength, *_ in patches:
        if isinstance(patch, list):
            row = own_strength * row + strength * _merged(patch[0][0], patch[1:])
    return row


def _first_values(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "_qdata"):  # ComfyUI's quantised tensors cannot be sliced.
        tensor = tensor.dequantize()
    values = torch.Tensor.as_subclass(tensor.detach(), torch.Tensor).flatten()
    if values.dtype == torch.uint8 and hasattr(tensor, "tensor_type"):  # It is ComfyUI-GGUF's.
        gguf = GGUF.load("Speed Up, for a GGUF model,")
        size, length = gguf.GGML_QUANT_SIZES[tensor.tensor_type]
        blocks = values[: length * -(-VALUES // size)].cpu().numpy()
        values = torch.from_numpy(gguf.dequantize(blocks, tensor.tensor_type))
    return np.nan_to_num(np.resize(values[:VALUES].cpu().float().numpy(), VALUES))


def are_alike(one: Weights, other: Weights) -> bool:
    a, b = np.array(one, float), np.array(other, float)
    return bool(a @ b > LEAST_CORRELATION * np.linalg.norm(a) * np.linalg.norm(b))
