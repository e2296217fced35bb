"""LTX-Video, and LTX-2, whose second stream is audio."""

import torch
from comfy.ldm.common_dit import rms_norm

from ....cache_backends.coefficients import Signal
from ....cache_backends.decision import Tokens
from ..family import DOUBLE, BlockArgs, BlockKey, Family, ModelInputs


class LtxVideo(Family):
    name = "LTX-Video"
    classes = ("lightricks.model.LTXVModel",)
    stacks = {DOUBLE: "transformer_blocks"}
    default_signal = Signal.MODULATED_INPUT

    def signal(self, kind: Signal, args: BlockArgs, timestep: torch.Tensor) -> torch.Tensor:
        video, table = args["img"], self.first_block.scale_shift_table
        time = args["vec"].unflatten(-1, table.shape)[:, :, :2]
        shift, scale = (table[:2].to(video) + time).unbind(2)
        return torch.addcmul(shift, rms_norm(video), 1 + scale)

    def published_polynomial(self, inputs: ModelInputs) -> str | None:
        return "ltxv" if (self.network.inner_dim, len(self.blocks)) == (2048, 28) else None


class Ltx2(Family):
    name = "LTX-2"
    classes = ("lightricks.av_model.LTXAVModel",)
    stacks = LtxVideo.stacks
    text_is_output = True

    def read(self, key: BlockKey, state: BlockArgs) -> Tokens:
        return Tokens(*state["img"])

    def write(self, key: BlockKey, args: BlockArgs, tokens: Tokens) -> BlockArgs:
        return {"img": tuple(tokens)}
