"""Wan 2.1 and 2.2: one list of blocks, which change the video tokens only."""

import re

import torch
from comfy.ldm.wan.model import WanModel, sinusoidal_embedding_1d

from ....cache_backends.coefficients import Signal
from ...options import Options
from ..family import DOUBLE, BlockArgs, Family, ModelInputs
from ..shard_plan import ByFrame, Cuts, LayerPair, PerFrame, PerToken, ShardPlan

SMALL, LARGE = (1536, 30), (5120, 40)  # width and depth of 1.3B and 14B
LATENT_AREA_BETWEEN_480P_AND_720P = 10_000
NAMED_WAN_22 = re.compile(r"wan[\W_]*2[\W_]?2|(high|low)[\W_]?noise|a14b", re.IGNORECASE)
# Wan 2.2 5B has a timestep for each frame.
BLOCK_INPUTS: Cuts = {"freqs": PerToken(), "e": PerFrame(ndim=4)}
ATTENTION = LayerPair(
    ("q", "k", "v", "k_img", "v_img"),
    ("o",),
    ("num_heads",),
    norms=("norm_q", "norm_k", "norm_k_img"),
)
LAYER_PAIRS = {"self_attn": ATTENTION, "cross_attn": ATTENTION, "ffn": LayerPair(("0",), ("2",))}
HEADS = ("head", "head_global")
AUDIO_INJECTOR = ByFrame(("audio_emb", "audio_emb_global"), length="seq_len")


class Wan(Family):
    name = "Wan"
    classes = (
        *("wan.model.WanModel", "wan.model.VaceWanModel", "wan.model.CameraWanModel"),
        *("wan.model.WanModel_S2V", "wan.model.HumoWanModel"),
        *("wan.model.SCAILWanModel", "wan.model.SCAIL2WanModel"),
        *("wan.model_animate.AnimateWanModel", "wan.model_wandancer.WanDancerModel"),
    )
    stacks = {DOUBLE: "blocks"}
    default_signal = Signal.TIME_PROJECTION
    latents_as_tokens = (
        *("reference_latents", "context_latents"),
        *("pose_video_latent", "reference_motion"),
    )
    shard_plan = ShardPlan(
        sequences=("img",),
        inputs={
            "blocks.*": BLOCK_INPUTS,
            "vace_blocks.*": BLOCK_INPUTS,
            "vace_blocks.0": {"c": PerToken(), "x": PerToken()},
            **{head: {"e": PerFrame(ndim=3)} for head in HEADS},
        },
        attention=("blocks.*.self_attn", "vace_blocks.*.self_attn"),  # cross-attention stays local
        gather_after=HEADS,
        by_frame={
            "audio_injector": AUDIO_INJECTOR,
            "music_injector": AUDIO_INJECTOR,
            "face_adapter.fuser_blocks.*": ByFrame(("motion_vec",)),
            "blocks.*.audio_cross_attn_wrapper": ByFrame(("audio",), entries=16),
        },
        layer_pairs={
            f"{stack}.*.{name}": pair
            for stack in ("blocks", "vace_blocks")
            for name, pair in LAYER_PAIRS.items()
        },
    )

    def unhooked_blocks(self, keywords: Options) -> int:
        controls = len(keywords.get("vace_strength", ()))
        return controls * len(getattr(self.network, "vace_blocks", ()))

    def signal(self, kind: Signal, args: BlockArgs, timestep: torch.Tensor) -> torch.Tensor:
        if kind is Signal.TIME_PROJECTION:
            return args["vec"].clone()
        waves = sinusoidal_embedding_1d(self.network.freq_dim, timestep)
        return self.network.time_embedding(waves.to(args["img"].dtype))

    def published_polynomial(self, inputs: ModelInputs) -> str | None:
        # The retention variants, because their suggested thresholds are near the node's default.
        network = self.network
        if type(network) is not WanModel:
            return None
        size, channels = (network.dim, len(network.blocks)), network.in_dim
        if (size, channels) == (SMALL, 16):
            return "wan2.1_t2v_1.3B_ret_mode"
        if (size, channels) == (LARGE, 16):
            # Wan 2.2's experts have this very shape, but each samples a part of the schedule.
            is_21 = inputs.whole_schedule and not NAMED_WAN_22.search(inputs.file_name)
            return "wan2.1_t2v_14B_ret_mode" if is_21 else None
        # Wan 2.2 I2V has no image embedding, and first-last-frame has positions in it.
        embedding = network.img_emb
        if (size, channels) == (LARGE, 36) and embedding is not None and embedding.emb_pos is None:
            area = inputs.latent_shape[-2] * inputs.latent_shape[-1]
            lines = 480 if area < LATENT_AREA_BETWEEN_480P_AND_720P else 720
            # The polynomial belongs to the weights, at whatever size they are run.
            named = re.search(r"(480|720)p", inputs.file_name, re.IGNORECASE)
            return f"wan2.1_i2v_{named[1] if named else lines}p_14B_ret_mode"
        return None
