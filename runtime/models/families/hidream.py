"""HiDream-I1, whose loops have no hooks."""

import re

import torch

from ....cache_backends.coefficients import Signal
from ..family import DOUBLE, SINGLE, BlockArgs, ImageAndText, ModelInputs

VARIANT = re.compile(r"i1[\W_]*(full|dev|fast)", re.IGNORECASE)


class HiDream(ImageAndText):
    name = "HiDream"
    classes = ("hidream.model.HiDreamImageTransformer2DModel",)
    stacks = {DOUBLE: "double_stream_blocks", SINGLE: "single_stream_blocks"}
    parameters = {
        DOUBLE: {"img": "image_tokens", "txt": "text_tokens"},
        SINGLE: {"img": "image_tokens"},
    }
    text_first = False

    def signal(self, kind: Signal, args: BlockArgs, timestep: torch.Tensor) -> torch.Tensor:
        if kind is Signal.TIME_EMBEDDING:
            return self.network.t_embedder(timestep, args["img"].dtype)
        return super().signal(kind, args, timestep)

    def published_polynomial(self, inputs: ModelInputs) -> str | None:
        variant = VARIANT.search(inputs.file_name)  # all three have the same shape
        return f"hidream_i1_{variant[1].lower()}" if variant and len(self.blocks) == 48 else None
