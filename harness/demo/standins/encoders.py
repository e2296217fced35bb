"""ComfyUI's own VAEs, with random weights."""

from pathlib import Path
from typing import Any

import comfy.sd
import torch
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.modules.diffusionmodules.model import Decoder, Encoder
from comfy.ldm.wan.vae import WanVAE
from safetensors.torch import save_file


def randomise(network: torch.nn.Module, seed: int = 0) -> None:
    generator = torch.Generator().manual_seed(seed)
    for name, weight in network.named_parameters():
        spread = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.05
        is_gain = "gamma" in name or (weight.ndim == 1 and name.endswith("weight"))
        weight.data.normal_(float(is_gain), spread, generator=generator)


def picture_layers(width: int = 128, blocks: int = 2) -> dict[str, Any]:
    layers = {"ch": width, "ch_mult": [1, 2, 4, 4], "num_res_blocks": blocks, "z_channels": 16}
    layers |= {"double_z": True, "resolution": 256, "in_channels": 3, "out_ch": 3}
    return layers | {"attn_resolutions": []}


def image_vae(width: int = 128, blocks: int = 2, seed: int = 0) -> Any:
    """Builds a picture VAE, which by default has the size of FLUX's."""
    config = {"embed_dim": 16, "ddconfig": picture_layers(width, blocks)}
    network = AutoencoderKL(**config)
    randomise(network, seed)
    vae = comfy.sd.VAE(network.state_dict(), config={"params": config})
    vae.latent_channels = 16
    return vae


def flux_vae() -> Any:
    """Builds FLUX's VAE as its file has it, with no layer between the encoder and the decoder."""
    halves = {"encoder": Encoder(**picture_layers()), "decoder": Decoder(**picture_layers())}
    return torch.nn.ModuleDict(halves)


def wan_vae(width: int = 96) -> Any:
    """Builds a video VAE, which by default has the size of Wan 2.1's and Qwen-Image's."""
    return WanVAE(width, 16, [1, 2, 4, 4], 2, [], [False, True, True])


def save_random(network: torch.nn.Module, path: Path) -> None:
    randomise(network)
    save_file(network.state_dict(), path)
