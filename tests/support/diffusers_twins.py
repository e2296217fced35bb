"""diffusers' FLUX and Wan holding the demo models' weights, and a euler loop over them."""

from functools import cache
from itertools import pairwise

import comfy.sd
import comfy.utils
import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from einops import rearrange
from safetensors.torch import load_file

from slipstream.harness.demo.standins import words
from slipstream.harness.demo.swap import MODELS

PROMPT = words.embed("a red ball on the grass moving left")[None]
EMPTY = words.embed("")[None]


def conditioning(text):
    return [[text, {"pooled_output": text.sum(1)}]]


@cache
def demo_model(family):
    return comfy.sd.load_diffusion_model(str(MODELS / f"demo_{family}.safetensors"))


def twin(family):
    weights = load_file(MODELS / f"demo_{family}.safetensors")
    return (_flux if family == "flux" else _wan)(weights).float().eval()


def _flux(weights):
    network = FluxTransformer2DModel(
        num_layers=2,
        num_single_layers=10,
        num_attention_heads=1,
        joint_attention_dim=words.TEXT_WIDTH,
        pooled_projection_dim=words.TEXT_WIDTH,
        guidance_embeds=True,
    )
    sources = comfy.utils.flux_to_diffusers(
        {"depth": 2, "depth_single_blocks": 10, "hidden_size": 128}
    )
    converted = {}
    for name in network.state_dict():
        source = sources[name]
        key, part, *reorder = (source, None) if isinstance(source, str) else source
        tensor = weights[key.replace("norm.scale", "norm.weight")]
        tensor = tensor if part is None else tensor.narrow(*part)
        converted[name] = reorder[0](tensor) if reorder else tensor
    network.load_state_dict(converted)
    return network


def _wan(weights):
    network = WanTransformer3DModel(
        num_attention_heads=1, text_dim=words.TEXT_WIDTH, ffn_dim=512, num_layers=10
    )
    network.load_state_dict(convert_wan_transformer_to_diffusers(weights))
    return network


def velocity(network, x, sigma, text):
    if isinstance(network, WanTransformer3DModel):
        return network(x, sigma[None] * 1000, text, return_dict=False)[0]
    side = x.shape[-1] // 2
    positions = torch.cartesian_prod(torch.zeros(1), *[torch.arange(float(side))] * 2)
    tokens = network(
        hidden_states=rearrange(x, "b c (h p) (w q) -> b (h w) (c p q)", p=2, q=2),
        encoder_hidden_states=text,
        pooled_projections=text.sum(1),
        timestep=sigma[None],
        img_ids=positions,
        txt_ids=torch.zeros(text.shape[1], 3),
        guidance=torch.tensor([3.5]),
    ).sample
    return rearrange(tokens, "b (h w) (c p q) -> b c (h p) (w q)", h=side, p=2, q=2)


@torch.no_grad()
def euler(network, x, sigmas, cfg=1.0):
    for sigma, following in pairwise(sigmas):
        direction = velocity(network, x, sigma, PROMPT)
        if cfg != 1:
            direction = torch.lerp(velocity(network, x, sigma, EMPTY), direction, cfg)
        x = x + (following - sigma) * direction
    return x
