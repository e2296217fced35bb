"""Qwen-Image with its Edit, and Qwen-Image 2.1."""

import torch

from ....cache_backends.coefficients import Signal
from ..family import DOUBLE, SINGLE, BlockArgs, Family, ImageAndText
from ..shard_plan import AttentionMask, LayerPair, PerToken, Positions, ShardPlan

MLP = LayerPair(("net.0.proj",), ("net.2",))
ATTENTION = LayerPair(
    ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj"),
    ("to_out.0", "to_add_out"),
    ("heads",),
)


class QwenImage(ImageAndText):
    name = "Qwen-Image"
    classes = ("qwen_image.model.QwenImageTransformer2DModel",)
    stacks = {DOUBLE: "transformer_blocks"}
    heads_at = "first_block.attn.heads"
    default_signal = Signal.MODULATED_INPUT
    shard_plan = ShardPlan(
        sequences=("txt", "img"),
        inputs={
            "transformer_blocks.*": {
                "image_rotary_emb": PerToken(axis=2),
                "encoder_hidden_states_mask": AttentionMask("txt"),
                "timestep_zero_index": Positions("img"),
            }
        },
        attention=("transformer_blocks.*",),
        gather_after=("proj_out",),
        layer_pairs={
            "transformer_blocks.*.attn": ATTENTION,
            "transformer_blocks.*.img_mlp": MLP,
            "transformer_blocks.*.txt_mlp": MLP,
        },
    )

    def signal(self, kind: Signal, args: BlockArgs, timestep: torch.Tensor) -> torch.Tensor:
        block, image = self.first_block, args["img"]
        # With index_timestep_zero, `vec` has a second half for the reference images.
        shift, scale, *_ = block.img_mod(args["vec"][: len(image), None]).chunk(6, dim=-1)
        return torch.addcmul(shift, block.img_norm1(image), 1 + scale)


class QwenImage21(Family):
    """Text, references and image are one stream. Without hooks, a first call runs blocks twice."""

    name = "Qwen-Image 2.1"
    classes = ("qwen_image21.model.QwenImage21Transformer2DModel",)
    stacks = {SINGLE: "transformer_blocks"}
    cost_of_hooks = (
        "Qwen-Image 2.1 turns off its own cache of the prompt and the reference images under a "
        "block cache. With reference images, Apply Auto Cache is likely to be faster."
    )
