"""The same random-weight VAE through Load VAE and through ours."""

from functools import cache

import folder_paths
import nodes
import torch
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.wan import vae2_2
from comfy.taesd.taesd import TAESD

from slipstream.harness.demo.standins import encoders
from slipstream.nodes.parallel.parallel_vae_loader import ParallelVAELoader

from .loading import FOLDER

FLUX2 = {"z_channels": 32, "batch_norm_latent": True}
VAES = {
    "flux": encoders.flux_vae,
    "flux2": lambda: AutoencoderKL(embed_dim=32, ddconfig=encoders.picture_layers() | FLUX2),
    "wan": lambda: encoders.wan_vae(16),
    "wan22": lambda: vae2_2.WanVAE(160, 256, 48, [1, 2, 4, 4], 2, [], [False, True, True]),
    "tiny": TAESD,
}
folder_paths.add_model_folder_path("vae", str(FOLDER / "vae"))
(FOLDER / "vae").mkdir()


@cache
def vae_file(kind):
    path = FOLDER / "vae" / f"{kind}.safetensors"
    with torch.no_grad():
        encoders.save_random(VAES[kind](), path)
    return path.name


def whole_vae(kind):
    return nodes.VAELoader().load_vae(vae_file(kind))[0]


def spread_vae(kind, devices="cpu,cpu", **options):
    return ParallelVAELoader.execute(vae_file(kind), devices, **options)[0]


@torch.inference_mode()
def decoded(vae, rows=7, columns=3, frames=2):
    shape = (1, vae.latent_channels, *(frames, rows, columns)[-vae.latent_dim :])
    latent = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return nodes.VAEDecode().decode(vae, {"samples": latent})[0]


@torch.inference_mode()
def encoded(vae, pictures):
    return nodes.VAEEncode().encode(vae, pictures)[0]["samples"]
