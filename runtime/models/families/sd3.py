"""Stable Diffusion 3 and 3.5."""

import torch

from ....cache_backends.coefficients import Signal
from ..family import DOUBLE, BlockArgs, ImageAndText


class SD3(ImageAndText):
    name = "SD3"
    classes = ("modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper",)
    stacks = {DOUBLE: "joint_blocks"}
    default_signal = Signal.MODULATED_INPUT

    def signal(self, kind: Signal, args: BlockArgs, timestep: torch.Tensor) -> torch.Tensor:
        block, image = self.first_block.x_block, args["img"]
        shift, scale, *_ = block.adaLN_modulation(args["vec"][:, None]).split(image.shape[-1], -1)
        return torch.addcmul(shift, block.norm1(image), 1 + scale)
