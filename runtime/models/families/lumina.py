"""Lumina2 and Z-Image: text and image are one stream, and the loop has no hooks."""

import torch

from ....cache_backends.coefficients import Signal
from ..family import DOUBLE, BlockArgs, Family, ModelInputs, Network
from ..shard_plan import Cuts, LayerPair, PerToken, Ranges, ShardPlan


def _fused_widths(attention: Network) -> dict[str, list[int]]:
    heads = (attention.n_local_heads, attention.n_local_kv_heads, attention.n_local_kv_heads)
    return {"qkv": [count * attention.head_dim for count in heads]}


ATTENTION = LayerPair(
    ("qkv",), ("out",), ("n_local_heads", "n_local_kv_heads"), fused=_fused_widths
)
MLP = LayerPair(("w1", "w3"), ("w2",))
LAYER_INPUTS: Cuts = {"freqs_cis": PerToken(), "timestep_zero_index": Ranges()}


class Lumina(Family):
    name = "Lumina2"
    classes = ("lumina.model.NextDiT",)
    stacks = {DOUBLE: "layers"}
    parameters = {DOUBLE: {"img": "x", "vec": "adaln_input"}}
    heads_at = "network.n_heads"
    default_signal = Signal.TIME_EMBEDDING
    shard_plan = ShardPlan(
        sequences=("img",),
        inputs={"layers.*": LAYER_INPUTS, "final_layer": {"timestep_zero_index": Ranges()}},
        attention=("layers.*", "noise_refiner.*"),
        gather_after=("final_layer",),
        refiners={"noise_refiner.*": LAYER_INPUTS},
        layer_pairs={
            f"{stack}.*.{name}": pair
            for stack in ("layers", "noise_refiner", "context_refiner")
            for name, pair in (("attention", ATTENTION), ("feed_forward", MLP))
        },
    )

    def signal(self, kind: Signal, args: BlockArgs, timestep: torch.Tensor) -> torch.Tensor:
        return args["vec"].clone()

    def published_polynomial(self, inputs: ModelInputs) -> str | None:
        # NewBie has Lumina2's width, and adds a pooled text to the time embedding.
        shape = (self.network.dim, len(self.blocks), self.network.clip_text_pooled_proj)
        return "lumina_2" if shape == (2304, 26, None) else None
