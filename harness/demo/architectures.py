"""Small FLUX, Wan and LTX-2 networks of ComfyUI's own classes, saved for UNETLoader.

UNETLoader detects any depth, and any width that is a multiple of 128 (one head each).
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from .standins.words import TEXT_WIDTH

HEAD_WIDTH = 128


def flux(width: int = 128, double: int = 2, single: int = 10, **changes: Any) -> Any:
    from comfy.ldm.flux.model import Flux

    config = {
        "in_channels": 16,
        "out_channels": 16,
        "vec_in_dim": TEXT_WIDTH,
        "context_in_dim": TEXT_WIDTH,
        "hidden_size": width,
        "mlp_ratio": 4.0,
        "num_heads": width // HEAD_WIDTH,
        "depth": double,
        "depth_single_blocks": single,
        "axes_dim": [16, 56, 56],
        "theta": 10000,
        "patch_size": 2,
        "qkv_bias": True,
        "guidance_embed": True,
        "txt_ids_dims": [],
    }
    return Flux(**config | changes, operations=torch.nn)


def full_size_flux() -> Any:
    return flux(3072, 19, 38, context_in_dim=4096, vec_in_dim=768)


def wan(width: int = 128, depth: int = 10, **changes: Any) -> Any:
    from comfy.ldm.wan.model import VaceWanModel, WanModel

    config = {
        "dim": width,
        "ffn_dim": 4 * width,
        "text_dim": TEXT_WIDTH,
        "num_heads": width // HEAD_WIDTH,
        "num_layers": depth,
    }
    network_class = VaceWanModel if "vace_layers" in changes else WanModel
    network = network_class(**config | changes, operations=torch.nn)
    for name, parameter in network.named_parameters():
        if name.endswith("modulation"):  # ComfyUI leaves these uninitialised
            torch.nn.init.normal_(parameter, std=width**-0.5)
    return network


def ltx2(width: int = 256, depth: int = 8) -> Any:
    """Builds an LTX-2 whose audio is half as wide as its video, as in the real model."""
    from comfy.ldm.lightricks.av_model import LTXAVModel

    heads = width // HEAD_WIDTH
    config = {
        **{"num_layers": depth, "caption_channels": TEXT_WIDTH // 2, "connector_num_layers": 0},
        **{"num_attention_heads": heads, "audio_num_attention_heads": heads},
        **{"attention_head_dim": HEAD_WIDTH, "audio_attention_head_dim": HEAD_WIDTH // 2},
        **{"cross_attention_dim": width, "audio_cross_attention_dim": width // 2},
        **{"connector_attention_head_dim": 8, "connector_num_attention_heads": 1},
    }
    network: Any = LTXAVModel(**config, operations=torch.nn)
    network.saved_config = config
    for name, parameter in network.named_parameters():
        if "table" in name or "registers" in name:  # ComfyUI leaves these uninitialised
            torch.nn.init.normal_(parameter, std=width**-0.5)
    return network


def in_bf16(build: Callable[[], torch.nn.Module], device: torch.device) -> Any:
    """Draws a large network's weights on the device, since the CPU would take minutes."""
    torch.manual_seed(0)
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with device:
            return build()
    finally:
        torch.set_default_dtype(default)


def save(network: Any, path: Path, dtype: torch.dtype = torch.float32) -> None:
    weights = {name: value.to(dtype).contiguous() for name, value in network.state_dict().items()}
    # The sizes that the loader does not read from the weights.
    config = {"text_dim": network.text_dim} if hasattr(network, "text_dim") else {}
    config |= getattr(network, "saved_config", {})
    save_file(weights, path, metadata={"config": json.dumps({"transformer": config})})
