"""FLUX.1: double blocks on separate image and text tokens, then single blocks on both joined."""

from typing import Any

import torch
from comfy.ldm.flux.model import Flux

from ....cache_backends.coefficients import Signal
from ....cache_backends.decision import Tokens
from .base import BlockArgs, BlockKey, Family, ModelInputs
from .sharding import FluxSharding

DEV_SHAPE = (3072, 19, 38, 64)  # width, double blocks, single blocks, input channels


class FluxFamily(Family):
    name = "FLUX.1"
    default_signal = Signal.MODULATED_INPUT
    sharding = FluxSharding
    _text_length = 0

    @staticmethod
    def matches(network: Any) -> bool:
        # FLUX.2 is the same class, with one modulation for all blocks.
        return type(network) is Flux and not network.params.global_modulation

    def block_keys(self) -> list[BlockKey]:
        doubles = [("double_block", i) for i in range(len(self.network.double_blocks))]
        return doubles + [("single_block", i) for i in range(len(self.network.single_blocks))]

    def read(self, key: BlockKey, state: BlockArgs) -> Tokens:
        if key[0] == "double_block":
            self._text_length = state["txt"].shape[1]
            return Tokens(state["img"], state["txt"])
        return Tokens(state["img"][:, self._text_length :], state["img"][:, : self._text_length])

    def write(self, key: BlockKey, args: BlockArgs, tokens: Tokens) -> BlockArgs:
        text: Any = self.read(key, args).text if tokens.text is None else tokens.text
        if key[0] == "double_block":
            return {"img": tokens.image, "txt": text}
        return {"img": torch.cat((text, tokens.image), dim=1)}

    def signal(self, kind: Signal, args: BlockArgs, timestep: torch.Tensor) -> torch.Tensor:
        block, image = self.network.double_blocks[0], args["img"]
        # With index_timestep_zero, `vec` has a second half for the reference images.
        modulation, _ = block.img_mod(args["vec"][: len(image)])
        return torch.addcmul(modulation.shift, block.img_norm1(image), 1 + modulation.scale)

    def published_polynomial(self, inputs: ModelInputs) -> str | None:
        params = self.network.params
        depths = (params.depth, params.depth_single_blocks)
        is_dev = (params.hidden_size, *depths, self.network.in_channels) == DEV_SHAPE
        return (
            self.corrected_polynomial("flux", inputs) if is_dev and params.guidance_embed else None
        )

    def corrected_polynomial(self, name: str, inputs: ModelInputs) -> str:
        # Kontext has dev's shape, and dev's polynomial garbles it.
        return "flux-kontext" if name == "flux" and "ref_latents" in inputs.keywords else name
