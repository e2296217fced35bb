"""ComfyUI's own image encoders, with random weights."""

from typing import Any

import comfy.sd
import torch
from comfy.ldm.models.autoencoder import AutoencoderKL


def randomise(network: torch.nn.Module, seed: int = 0) -> None:
    generator = torch.Generator().manual_seed(seed)
    for name, weight in network.named_parameters():
        spread = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.05
        is_gain = "gamma" in name or (weight.ndim == 1 and name.endswith("weight"))
        weight.data.normal_(float(is_gain), spread, generator=generator)


def image_vae(width: int = 128, blocks: int = 2, seed: int = 0) -> Any:
    """As it stands, of the size of FLUX's."""
    layers = {"ch": width, "ch_mult": [1, 2, 4, 4], "num_res_blocks": blocks, "z_channels": 16}
    layers |= {"double_z": True, "resolution": 256, "in_channels": 3, "out_ch": 3}
    config = {"embed_dim": 16, "ddconfig": layers | {"attn_resolutions": []}}
    network = AutoencoderKL(**config)
    randomise(network, seed)
    vae = comfy.sd.VAE(network.state_dict(), config={"params": config})
    vae.latent_channels = 16
    return vae
