"""A tiny random-weight model of every supported kind. docs/models.md is made from this list."""

from dataclasses import dataclass, field
from functools import cache

import comfy.model_patcher
import comfy.nested_tensor
import comfy.supported_models
import pytest
import torch
from comfy.ldm.chroma_radiance.model import ChromaRadianceParams

from slipstream.harness.demo.sampling import random_text
from slipstream.harness.demo.standins.words import TEXT_WIDTH as TEXT
from slipstream.runtime.parallel.weights.files import ModelFile

from .models import empty_latent
from .patches import seeded

DEPTH, WIDTH = 4, 160  # 5 heads, which no test's number of ranks divides


@dataclass(frozen=True)
class Specimen:
    config: str  # a class in comfy.supported_models
    network: dict
    conditioning: dict = field(default_factory=dict)
    audio: tuple[int, ...] | None = None


FLUX_BLOCKS = {
    **{"hidden_size": WIDTH, "mlp_ratio": 2.0, "num_heads": 5, "axes_dim": [8, 12, 12]},
    **{"depth": 2, "depth_single_blocks": 2, "theta": 10000, "qkv_bias": True, "patch_size": 2},
    **{"in_channels": 16, "out_channels": 16, "context_in_dim": TEXT, "vec_in_dim": TEXT},
}
FLUX = FLUX_BLOCKS | {"guidance_embed": True, "txt_ids_dims": []}
FLUX2 = FLUX | {
    **{"in_channels": 128, "out_channels": 128, "patch_size": 1, "axes_dim": [8] * 4},
    **{"global_modulation": True, "mlp_silu_act": True, "ops_bias": False, "qkv_bias": False},
    **{"vec_in_dim": None, "txt_ids_dims": [3], "default_ref_method": "index"},
}
CHROMA = FLUX_BLOCKS | {
    **{"in_channels": 64, "in_dim": 64, "out_dim": WIDTH, "hidden_dim": 32, "n_layers": 1},
    **{"out_channels": 64, "txt_ids_dims": []},
}
RADIANCE = CHROMA | {
    **{"in_channels": 3, "out_channels": 3, "nerf_hidden_size": 8, "nerf_mlp_ratio": 2},
    **{"nerf_depth": 1, "nerf_max_freqs": 2, "nerf_tile_size": 0, "use_x0": False},
    **{
        "nerf_final_head_type": "conv",
        "nerf_embedder_dtype": None,
    },
}
if "use_sequential_txt_ids" in ChromaRadianceParams.__annotations__:
    RADIANCE["use_sequential_txt_ids"] = False
HUNYUAN = FLUX_BLOCKS | {
    **{"patch_size": [1, 2, 2], "guidance_embed": True, "byt5": False, "meanflow": False},
    **{"use_cond_type_embedding": False, "vision_in_dim": None, "meanflow_sum": False},
}
HEADS = {"num_layers": DEPTH, "attention_head_dim": 32, "num_attention_heads": 5}
QWEN = HEADS | {"joint_attention_dim": TEXT, "axes_dims_rope": (8, 12, 12)}
LTX = HEADS | {"cross_attention_dim": WIDTH, "caption_channels": TEXT}
LTX2 = LTX | {
    **{"audio_cross_attention_dim": 80, "audio_attention_head_dim": 16},
    **{"audio_num_attention_heads": 5, "caption_channels": TEXT // 2, "connector_num_layers": 0},
    **{"connector_attention_head_dim": 8, "connector_num_attention_heads": 1},
}
SD35 = {
    **{"in_channels": 16, "depth": 2, "num_blocks": DEPTH, "adm_in_channels": TEXT},
    **{"pos_embed_max_size": 8, "num_patches": 64, "input_size": None, "qk_norm": "rms"},
    "x_block_self_attn_layers": [0, 1],
    "context_embedder_config": {
        "target": "torch.nn.Linear",
        "params": {"in_features": TEXT, "out_features": 128},
    },
}
LUMINA = {
    **{"in_channels": 16, "dim": WIDTH, "n_layers": DEPTH, "n_refiner_layers": 1, "n_heads": 10},
    **{"cap_feat_dim": TEXT, "axes_dims": [4, 6, 6], "qk_norm": True, "n_kv_heads": 5},
}
Z_IMAGE = LUMINA | {
    **{"dim": 256, "n_heads": 16, "n_kv_heads": 16, "ffn_dim_multiplier": 1.0},
    **{"z_image_modulation": True, "time_scale": 1000.0, "pad_tokens_multiple": 32},
}
HIDREAM = HEADS | {
    **{"patch_size": 2, "in_channels": 16, "num_layers": 2, "num_single_layers": 2},
    **{"caption_channels": [TEXT, TEXT], "text_emb_dim": TEXT, "axes_dims_rope": (16, 8, 8)},
    "llama_layers": [0, 1, 2, 3],
}
WAN = {"dim": WIDTH, "ffn_dim": 128, "text_dim": TEXT, "num_heads": 5, "num_layers": DEPTH}
KREA = {
    **{"features": WIDTH, "heads": 10, "kvheads": 5, "layers": DEPTH, "multiplier": 2},
    **{"txtdim": TEXT // 2, "txtlayers": 2, "txtheads": 2, "txtkvheads": 2},
}
H3 = {
    **{"hidden_size": 96, "num_layers": DEPTH, "token_refiner_num_layers": 1, "text_dim": TEXT},
    **{"num_attention_heads": 5, "attention_head_dim": 32, "ffn_hidden_size": 128},
    **{"time_embed_hidden_size": 32, "time_embed_dim": 32, "rope_inv_freq_len": 4},
}
PREDICT2 = {
    **{"max_img_h": 16, "max_img_w": 16, "max_frames": 4, "in_channels": 16, "out_channels": 16},
    **{"patch_spatial": 2, "patch_temporal": 1, "model_channels": 96, "num_blocks": DEPTH},
    **{"num_heads": 2, "crossattn_emb_channels": TEXT, "pos_emb_cls": "rope3d"},
    **{"use_adaln_lora": True, "adaln_lora_dim": 16},
}
PICTURE, CLIP = [seeded(1, 16, 6, 6)], [seeded(1, 16, 1, 8, 8)]
MASK = {"attention_mask": torch.ones(1, 8, dtype=torch.long)}
EDIT = {"reference_latents": CLIP, "reference_latents_method": "index_timestep_zero"}
VACE = {"vace_frames": [seeded(1, 32, 2, 8, 8)], "vace_strength": [1.0]}

ZOO = {
    "FLUX.1 dev, schnell, Fill": Specimen("Flux", FLUX),
    "FLUX.1 Kontext": Specimen("Flux", FLUX, {"reference_latents": PICTURE}),
    "FLUX.2": Specimen("Flux2", FLUX2, {"reference_latents": [seeded(1, 128, 4, 4)]}),
    "Chroma": Specimen("Chroma", CHROMA),
    "Chroma Radiance": Specimen("ChromaRadiance", RADIANCE),
    "Qwen-Image": Specimen("QwenImage", QWEN),
    "Qwen-Image-Edit": Specimen("QwenImage", QWEN, EDIT),
    "HunyuanVideo": Specimen("HunyuanVideo", HUNYUAN),
    "HunyuanVideo I2V": Specimen("HunyuanVideo", HUNYUAN, {"guiding_frame_index": 0}),
    "LTX-Video": Specimen("LTXV", LTX, MASK),
    "LTX-2": Specimen("LTXAV", LTX2, audio=(1, 8, 6, 16)),
    "MiniMax H3": Specimen("MiniMaxH3", H3, audio=(1, 32, 2, 6)),
    "Krea 2": Specimen("Krea2", KREA),
    "SD3, SD3.5": Specimen("SD3", SD35),
    "Lumina2": Specimen("Lumina2", LUMINA),
    "Z-Image": Specimen("ZImage", Z_IMAGE),
    "HiDream-I1": Specimen("HiDream", HIDREAM, {"conditioning_llama3": seeded(1, 4, 5, TEXT)}),
    "Wan 2.1 and 2.2 T2V, I2V, 5B": Specimen("WAN21_T2V", WAN),
    "Wan VACE": Specimen("WAN21_Vace", WAN | {"vace_layers": 2, "vace_in_dim": 96}, VACE),
    "Wan Fun Camera": Specimen(
        "WAN22_Camera", WAN, {"camera_conditions": seeded(1, 24, 2, 64, 64)}
    ),
    "Wan S2V": Specimen(
        "WAN22_S2V",
        WAN | {"audio_dim": 16, "audio_inject_layers": [0, 2]},
        {"audio_embed": seeded(1, 25, 16, 8), "reference_latents": CLIP},
    ),
    "Wan HuMo": Specimen("WAN21_HuMo", WAN),
    "Wan Animate": Specimen(
        "WAN22_Animate", WAN | {"num_layers": 5}, {"pose_video_latent": CLIP[0]}
    ),
    "Wan SCAIL": Specimen("WAN21_SCAIL", WAN | {"in_dim": 20}),
    "Wan SCAIL-2": Specimen("WAN21_SCAIL2", WAN | {"in_dim": 20}),
    "WanDancer": Specimen("WAN22_WanDancer", WAN | {"audio_inject_layers": [0, 2]}),
    "Cosmos Predict2": Specimen("CosmosT2IPredict2", PREDICT2),
    "AuraFlow": Specimen(
        "AuraFlow",
        {"dim": WIDTH, "n_layers": 7, "n_double_layers": 0, "n_heads": 5, "max_seq": 64}
        | {"global_conddim": WIDTH, "cond_seq_dim": TEXT},
    ),
}


def built(config_name, network, dtype=torch.float32, device="cpu"):
    """One of ComfyUI's `BaseModel`s, with no weights in it yet."""
    if not hasattr(comfy.supported_models, config_name):
        pytest.skip(f"this ComfyUI has no {config_name}")
    config_class = getattr(comfy.supported_models, config_name)
    config = config_class(config_class.unet_config | network)
    config.set_inference_dtype(dtype, None)
    return config.get_model({}, device=torch.device(device))


class QuickMotionEncoder(torch.nn.Module):
    """Wan Animate's own has a fixed size, and takes seconds for a frame."""

    def get_motion(self, faces):
        return faces.flatten(1)[:, :512]


def randomised(model):
    generator = torch.Generator().manual_seed(0)
    network = model.diffusion_model
    if hasattr(network, "motion_encoder"):
        network.motion_encoder = QuickMotionEncoder()
    for name, tensor in network.state_dict().items():
        is_gain = tensor.ndim == 1 and "norm" in name and "bias" not in name
        spread = 0.7 / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else 0.05
        rows = tensor.shape if tensor.numel() < 2_000_000 else tensor.shape[1:]  # that is quicker
        tensor.copy_(torch.randn(rows, generator=generator) * spread + is_gain)
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


@cache
def specimen_model(name, dtype=torch.float32):
    return randomised(built(ZOO[name].config, ZOO[name].network, dtype))


@dataclass(frozen=True)
class SpecimenFile(ModelFile):
    """ComfyUI detects most families only at their full width, so workers build these by name."""

    def load(self):
        specimen = ZOO[self.options["name"]]
        return randomised(built(specimen.config, specimen.network))


def job_for(name):
    """Keywords for `sample`."""
    specimen = ZOO[name]
    latent = empty_latent(specimen_model(name), frames=1 if name == "Krea 2" else 2)
    if name == "MiniMax H3":  # its format counts the audio's channels
        latent = latent[:, :24]
    if specimen.audio:
        audio = torch.zeros(specimen.audio)
        latent = comfy.nested_tensor.NestedTensor((latent, audio))
    # ComfyUI 0.16.3 cannot batch HunyuanVideo I2V, and leaves prompts of these lengths apart.
    lengths = (7, 11) if "guiding_frame_index" in specimen.conditioning else (8, 8)
    texts = [random_text(i, n, **specimen.conditioning) for i, n in enumerate(lengths, 1)]
    return {"latent": latent, "positive": texts[0], "negative": texts[1]}
