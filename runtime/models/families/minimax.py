"""MiniMax H3: text, references, audio and video are packed into one stream, with no batch axis."""

from ..family import DOUBLE, Family
from ..shard_plan import LayerPair, PerToken, Ranges, ShardPlan


class MiniMaxH3(Family):
    name = "MiniMax H3"
    classes = ("minimax.model.MiniMaxH3Model",)
    stacks = {DOUBLE: "blocks"}
    heads_at = "first_block.attn.heads"
    latents_as_tokens = ("minimax_keyframes", "minimax_refs")
    shard_plan = ShardPlan(
        sequences=("img",),
        inputs={"blocks.*": {"mod_segments": Ranges(), "rope_freqs": PerToken()}},
        attention=("blocks.*",),
        layer_pairs={
            "blocks.*.attn": LayerPair(("qkv_proj",), ("out_proj",), ("heads",)),
            "blocks.*.mlp": LayerPair(("fc1",), ("fc2",)),
        },
    )

    @property
    def width(self) -> int:
        return int(self.network.hidden_size)
