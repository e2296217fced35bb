"""Knows a model by a few of its weights, which a new file name, fp8 and LoRAs leave alike."""

import zlib

import numpy as np
from comfy.model_patcher import ModelPatcher

from ...blocks.remote import remote_of

TENSORS, VALUES = 8, 32
# Rounding to fp8 leaves a correlation of over 0.995.
LEAST_CORRELATION = 0.99

Weights = tuple[int, ...]


def weights_of(patcher: ModelPatcher) -> Weights:
    """Returns `VALUES` values from each of `TENSORS` matrices, each set scaled to 127."""
    if remote := remote_of(patcher.model):  # Only the workers have weights, so the file must do.
        with open(remote.path, "rb") as file:
            file.seek(file.seek(0, 2) // 2)
            generator = np.random.default_rng(zlib.crc32(file.read(1 << 16)))
        return tuple(generator.integers(-127, 128, TENSORS * VALUES).tolist())
    network = patcher.model.diffusion_model
    tensors = dict((*network.named_parameters(), *network.named_buffers()))
    names = sorted(name for name, tensor in tensors.items() if tensor.ndim > 1)
    # Scales and other helpers of a quantised file would shift the choice among the matrices.
    names = [name for name in names if name.endswith(".weight")] or names
    values: list[int] = []
    for index in np.linspace(0, len(names) - 1, TENSORS).round().astype(int):
        unpatched = patcher.backup.get(f"diffusion_model.{names[index]}")  # A LoRA is on it now.
        tensor = tensors[names[index]] if unpatched is None else unpatched.weight
        if hasattr(tensor, "_qdata"):  # ComfyUI's quantised tensors cannot be sliced.
            tensor = tensor.dequantize()
        row = np.resize(tensor.detach().flatten()[:VALUES].cpu().float().numpy(), VALUES)
        row = np.nan_to_num(row)
        values += (127 * row / (np.abs(row).max() + 1e-30)).round().astype(int).tolist()
    return tuple(values)


def are_alike(one: Weights, other: Weights) -> bool:
    a, b = np.array(one, float), np.array(other, float)
    return bool(a @ b >= LEAST_CORRELATION * np.linalg.norm(a) * np.linalg.norm(b))
