"""LTX-Video, and LTX-2, whose second stream is audio."""

import copy
import math
from typing import Any

import comfy.ldm.lightricks.model
import torch
from comfy.ldm.common_dit import rms_norm

from ....cache_backends.coefficients import Signal
from ....cache_backends.decision import Tokens
from ..family import DOUBLE, BlockArgs, BlockKey, Family, ModelInputs
from ..shard_plan import AttentionMask, LayerPair, PerToken, ShardPlan, Sliced


def _rotations(parts: tuple[object, ...], tokens: slice) -> tuple[object, ...]:
    """Cuts the rotary embeddings to `tokens`. Older ComfyUI has the heads before the tokens."""
    return tuple(
        (part[:, :, tokens] if part.ndim == 4 else part[:, tokens])
        if isinstance(part, torch.Tensor)
        else part
        for part in parts
    )


def _own_heads(parts: tuple[object, ...], own: slice, heads: int) -> tuple[object, ...]:
    def cut(part: torch.Tensor) -> torch.Tensor:
        axis = 1 if part.ndim == 4 else 2
        size = part.shape[axis] // heads
        return part.narrow(axis, own.start * size, (own.stop - own.start) * size)

    return tuple(cut(part) if isinstance(part, torch.Tensor) else part for part in parts)


def _compressed_timestep(whole: Any, tokens: slice) -> object:
    """Cuts a timestep with a row per frame to `tokens`, with a row per equal run within a frame."""
    if whole.num_frames * whole.patches_per_frame == 1:
        return whole
    own, run = copy.copy(whole), math.gcd(tokens.start, tokens.stop, whole.patches_per_frame)
    firsts = torch.arange(tokens.start, tokens.stop, run, device=whole.data.device)
    own.data = whole.data[:, firsts // whole.patches_per_frame]
    own.num_frames, own.patches_per_frame = len(firsts), run
    return own


def _attend_with_guides(*qkv_heads_mask: object) -> torch.Tensor:
    attend = vars(comfy.ldm.lightricks.model)["_attention_with_guide_mask"]
    return attend(*qkv_heads_mask, attn_precision=None, transformer_options={})


ROTATIONS, TIMESTEP = Sliced(_rotations), Sliced(_compressed_timestep)
GUIDE_MASK = AttentionMask(attend=_attend_with_guides)
ATTENTION = LayerPair(
    ("to_q", "to_k", "to_v", "to_gate_logits"),
    ("to_out.0",),
    ("heads",),
    norms=("q_norm", "k_norm"),
    head_inputs={"pe": _own_heads, "k_pe": _own_heads},
)
ATTENTIONS = (
    "attn1",
    "attn2",
    "audio_attn1",
    "audio_attn2",
    "audio_to_video_attn",
    "video_to_audio_attn",
)
LAYER_PAIRS = {
    **{f"transformer_blocks.*.{name}": ATTENTION for name in ATTENTIONS},
    **{
        f"transformer_blocks.*.{name}": LayerPair(("net.0.proj",), ("net.2",))
        for name in ("ff", "audio_ff")
    },
}


class LtxBlocks(Family):
    stacks = {DOUBLE: "transformer_blocks"}
    heads_at = "network.num_attention_heads"


class LtxVideo(LtxBlocks):
    name = "LTX-Video"
    classes = ("lightricks.model.LTXVModel",)
    default_signal = Signal.MODULATED_INPUT
    shard_plan = ShardPlan(
        sequences=("img",),
        inputs={
            "transformer_blocks.*": {
                "timestep": PerToken(),
                "pe": ROTATIONS,
                "self_attention_mask": GUIDE_MASK,
            }
        },
        attention=("transformer_blocks.*.attn1",),
        signal_inputs={"vec": PerToken()},
        layer_pairs=LAYER_PAIRS,
    )

    def signal(self, kind: Signal, args: BlockArgs, timestep: torch.Tensor) -> torch.Tensor:
        video, table = args["img"], self.first_block.scale_shift_table
        time = args["vec"].unflatten(-1, table.shape)[:, :, :2]
        shift, scale = (table[:2].to(video) + time).unbind(2)
        return torch.addcmul(shift, rms_norm(video), 1 + scale)

    def published_polynomial(self, inputs: ModelInputs) -> str | None:
        return "ltxv" if (self.network.inner_dim, len(self.blocks)) == (2048, 28) else None


class Ltx2(LtxBlocks):
    name = "LTX-2"
    classes = ("lightricks.av_model.LTXAVModel",)
    text_is_output = True
    shard_plan = ShardPlan(
        sequences=("img",),  # the video. The audio is short, so every rank has all of it
        inputs={
            "transformer_blocks.*": {
                **dict.fromkeys(("v_pe", "v_cross_pe"), ROTATIONS),
                **dict.fromkeys(("v_timestep", "v_cross_gate_timestep"), TIMESTEP),
                "v_cross_scale_shift_timestep": TIMESTEP,
                "self_attention_mask": GUIDE_MASK,
            }
        },
        attention=("transformer_blocks.*.attn1",),
        attention_from_whole=("transformer_blocks.*.video_to_audio_attn",),
        layer_pairs=LAYER_PAIRS,
    )

    def read(self, key: BlockKey, state: BlockArgs) -> Tokens:
        return Tokens(*state["img"])

    def write(self, key: BlockKey, args: BlockArgs, tokens: Tokens) -> BlockArgs:
        return {"img": tuple(tokens)}
