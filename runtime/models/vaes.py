"""The VAEs that ranks can divide by rows: their layers look one row up and down, or at all."""

from torch.nn import Conv3d, Module

PICTURE_PARTS = "modules.diffusionmodules.model"
WAN = ("wan.vae.WanVAE", "wan.vae2_2.WanVAE")
PICTURES = ("models.autoencoder.AutoencodingEngine", "models.autoencoder.AutoencoderKL")
ATTENTION = "optimized_attention"  # the attribute in which an attention block keeps its function
COVERED = "FLUX, FLUX.2, Z-Image, SD, Wan and Qwen-Image"


def _class_of(module: object) -> str:
    return f"{type(module).__module__}.{type(module).__name__}".removeprefix("comfy.ldm.")


def divides_by_rows(network: Module) -> bool:
    if _class_of(network) not in PICTURES:
        return _class_of(network) in WAN
    parts = _class_of(network.encoder), _class_of(network.decoder)
    is_for_video = any(isinstance(layer, Conv3d) for layer in network.modules())
    return parts == (f"{PICTURE_PARTS}.Encoder", f"{PICTURE_PARTS}.Decoder") and not is_for_video
