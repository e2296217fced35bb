"""Qwen-Image and its Edit."""

import torch

from ....cache_backends.coefficients import Signal
from ..family import DOUBLE, BlockArgs, ImageAndText


class QwenImage(ImageAndText):
    name = "Qwen-Image"
    classes = ("qwen_image.model.QwenImageTransformer2DModel",)
    stacks = {DOUBLE: "transformer_blocks"}
    default_signal = Signal.MODULATED_INPUT

    def signal(self, kind: Signal, args: BlockArgs, timestep: torch.Tensor) -> torch.Tensor:
        block, image = self.first_block, args["img"]
        # With index_timestep_zero, `vec` has a second half for the reference images.
        shift, scale, *_ = block.img_mod(args["vec"][: len(image), None]).chunk(6, dim=-1)
        return torch.addcmul(shift, block.img_norm1(image), 1 + scale)
