"""Krea 2: text and image are one stream, and the loop has no hooks."""

import torch

from ....cache_backends.coefficients import Signal
from ..family import DOUBLE, BlockArgs, Family
from ..shard_plan import LayerPair, PerToken, Positions, ShardPlan


class Krea2(Family):
    name = "Krea 2"
    classes = ("krea2.model.SingleStreamDiT",)
    stacks = {DOUBLE: "blocks"}
    parameters = {DOUBLE: {"img": "x", "vec": "vec"}}
    heads_at = "network.heads"
    default_signal = Signal.MODULATED_INPUT
    shard_plan = ShardPlan(
        sequences=("img",),
        inputs={"blocks.*": {"freqs": PerToken(axis=2), "timestep_zero_index": Positions()}},
        attention=("blocks.*",),
        gather_after=("last",),
        option_inputs={"img_slice": Positions()},
        layer_pairs={
            "blocks.*.attn": LayerPair(("wq", "wk", "wv", "gate"), ("wo",), ("heads", "kvheads")),
            "blocks.*.mlp": LayerPair(("gate", "up"), ("down",)),
        },
    )

    @property
    def patch_area(self) -> int:
        return int(self.network.patch**2)

    def signal(self, kind: Signal, args: BlockArgs, timestep: torch.Tensor) -> torch.Tensor:
        block, tokens = self.first_block, args["img"]
        # With index_timestep_zero, `vec` has a second half for the reference images.
        scale, shift, *_ = block.mod(args["vec"][: len(tokens)])
        return torch.addcmul(shift, block.prenorm(tokens), 1 + scale)
