"""Lumina2 and Z-Image: text and image are one stream, and the loop has no hooks."""

import torch

from ....cache_backends.coefficients import Signal
from ..family import DOUBLE, BlockArgs, Family, ModelInputs


class Lumina(Family):
    name = "Lumina2"
    classes = ("lumina.model.NextDiT",)
    stacks = {DOUBLE: "layers"}
    parameters = {DOUBLE: {"img": "x", "vec": "adaln_input"}}
    default_signal = Signal.TIME_EMBEDDING

    def signal(self, kind: Signal, args: BlockArgs, timestep: torch.Tensor) -> torch.Tensor:
        return args["vec"].clone()

    def published_polynomial(self, inputs: ModelInputs) -> str | None:
        # NewBie has Lumina2's width, and adds a pooled text to the time embedding.
        shape = (self.network.dim, len(self.blocks), self.network.clip_text_pooled_proj)
        return "lumina_2" if shape == (2304, 26, None) else None
