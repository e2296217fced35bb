"""A test model's file, quantised as the files that people download are."""

import json
from functools import cache

import gguf
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from .loading import model_file


def _is_quantised(name, weight):
    return "blocks." in name and name.endswith(".weight") and weight.ndim == 2


@cache
def quantised_file(kind, storage):
    """`storage` is a GGUF type's name, "fp8", "scaled fp8" or "int8"."""
    source = model_file(kind)
    weights, metadata = load_file(source), safe_open(source, "pt").metadata()
    stem = source.with_name(f"{kind} {storage}")
    if storage.isupper():
        return write_gguf(stem.with_suffix(".gguf"), weights, storage, metadata)
    layers = {}
    for name, weight in list(weights.items()):
        if _is_quantised(name, weight) and storage == "int8":  # rotated, as MiniMax H3's is
            weights[f"{name}_scale"] = scale = weight.abs().amax(1, keepdim=True) / 127
            weights[name] = (weight / scale).round().to(torch.int8)
            rotation = {"convrot": True, "convrot_groupsize": 64}
            layers[name.removesuffix(".weight")] = {"format": "int8_tensorwise", **rotation}
        elif _is_quantised(name, weight):
            if storage == "scaled fp8":
                weights[f"{name}_scale"] = scale = weight.abs().max() / 448
                layers[name.removesuffix(".weight")] = {"format": "float8_e4m3fn"}
                weight = weight / scale
            weights[name] = weight.to(torch.float8_e4m3fn)
    if layers:
        metadata["_quantization_metadata"] = json.dumps({"layers": layers})
    save_file(weights, stem.with_suffix(".safetensors"), metadata)
    return stem.with_suffix(".safetensors")


def write_gguf(path, weights, storage, metadata):
    writer, kind = gguf.GGUFWriter(path, "flux"), gguf.GGMLQuantizationType[storage]
    for key, text in metadata.items():
        writer.add_string(key, text)
    for name, weight in weights.items():
        if _is_quantised(name, weight):
            writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def expanded_file(path):
    """A GGUF file's weights as the `gguf` package expands them, saved for Load Diffusion Model."""
    reader, target = gguf.GGUFReader(path), path.with_suffix(".expanded.safetensors")
    weights = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in reader.tensors}
    save_file(weights, target, {"config": reader.get_field("config").contents()})
    return target
