"""FLUX, and the models that are built of its blocks."""

from dataclasses import replace

import torch
from comfy.ldm.flux.layers import apply_mod

from ....cache_backends.coefficients import Signal
from ..family import DOUBLE, SINGLE, BlockArgs, ImageAndText, ModelInputs, Network
from ..shard_plan import AttentionMask, Cuts, LayerPair, PerToken, Ranges, ShardPlan


def _single_block_widths(block: Network) -> dict[str, list[int]]:
    """Lists what a single block fuses: linear1 makes q, k, v and the MLP's input side by side."""
    width, mlp = block.hidden_size, block.mlp_hidden_dim
    gated = block.mlp_hidden_dim_first // mlp
    return {"linear1": [width] * 3 + [mlp] * gated, "linear2": [width, mlp]}


MLP = LayerPair(("0", "gate_proj", "up_proj"), ("2", "down_proj"))
LAYER_PAIRS = {
    "double_blocks.*": LayerPair(
        ("img_attn.qkv", "txt_attn.qkv"), ("img_attn.proj", "txt_attn.proj"), ("num_heads",)
    ),
    "double_blocks.*.img_mlp": MLP,
    "double_blocks.*.txt_mlp": MLP,
    "single_blocks.*": LayerPair(
        ("linear1",),
        ("linear2",),
        ("num_heads",),
        widths=("hidden_size", "mlp_hidden_dim_first"),
        fused=_single_block_widths,
    ),
}
BLOCK_INPUTS: Cuts = {"pe": PerToken(axis=2), "attn_mask": AttentionMask()}
# Reference images, and HunyuanVideo's first frame, may have a timestep of their own.
OWN_TIMESTEPS: Cuts = {"modulation_dims_img": Ranges("img"), "modulation_dims_txt": Ranges("txt")}
PLAN = ShardPlan(
    sequences=("txt", "img"),
    inputs={
        "double_blocks.*": BLOCK_INPUTS | OWN_TIMESTEPS,
        "single_blocks.*": BLOCK_INPUTS | {"modulation_dims": Ranges()},
    },
    attention=("double_blocks.*", "single_blocks.*"),
    signal_inputs=OWN_TIMESTEPS,
    layer_pairs=LAYER_PAIRS,
    whole_sequence_options=("view_grid", "token_keep", "chunked_attention_override"),
)
FLUX_INPUTS: dict[str, Cuts] = {
    "single_blocks.*": BLOCK_INPUTS | {"modulation_dims": Ranges("img", after="txt")},
    "final_layer": {"modulation_dims": Ranges("img")},
}


class FluxBlocks(ImageAndText):
    stacks = {DOUBLE: "double_blocks", SINGLE: "single_blocks"}
    default_signal = Signal.MODULATED_INPUT
    shard_plan = PLAN

    def signal(self, kind: Signal, args: BlockArgs, timestep: torch.Tensor) -> torch.Tensor:
        block, image, vec = self.first_block, args["img"], args["vec"]
        # With index_timestep_zero, `vec` has a second part for the reference images.
        modulation, _ = vec[0] if isinstance(vec, tuple) else block.img_mod(vec[: len(image)])
        parts = args.get("modulation_dims_img")  # HunyuanVideo's first frame has its own
        shift, scale = (m if parts else m[:, :1] for m in (modulation.shift, modulation.scale))
        return apply_mod(block.img_norm1(image), 1 + scale, shift, parts)

    def has_shape(self, width: int, doubles: int, singles: int, channels: int) -> bool:
        params = self.network.params
        found = (params.hidden_size, params.depth, params.depth_single_blocks)
        return (*found, self.network.in_channels) == (width, doubles, singles, channels)


class Flux(FluxBlocks):
    name = "FLUX.1"
    classes = ("flux.model.Flux",)
    shard_plan = replace(PLAN, inputs=PLAN.inputs | FLUX_INPUTS, gather_after=("final_layer",))

    @classmethod
    def matches(cls, network: Network) -> bool:
        # FLUX.2 is the same class, with one modulation for all blocks.
        return super().matches(network) and not network.params.global_modulation

    def published_polynomial(self, inputs: ModelInputs) -> str | None:
        is_dev = self.has_shape(3072, 19, 38, 64) and self.network.params.guidance_embed
        return self.corrected_polynomial("flux", inputs) if is_dev else None

    def corrected_polynomial(self, name: str, inputs: ModelInputs) -> str:
        # Kontext has dev's shape, and dev's polynomial garbles it.
        return "flux-kontext" if name == "flux" and "ref_latents" in inputs.keywords else name


class Flux2(FluxBlocks):
    name = "FLUX.2"
    classes = Flux.classes  # those that FLUX.1 leaves
    shard_plan = Flux.shard_plan


class Chroma(FluxBlocks):
    name = "Chroma"
    classes = ("chroma.model.Chroma", "chroma_radiance.model.ChromaRadiance")

    def runs(self, kind: str, index: int) -> bool:
        return index not in (self.network.skip_mmdit if kind == DOUBLE else self.network.skip_dit)


class HunyuanVideo(FluxBlocks):
    name = "HunyuanVideo"
    classes = ("hunyuan_video.model.HunyuanVideo",)

    def published_polynomial(self, inputs: ModelInputs) -> str | None:
        is_t2v = not {"guiding_frame_index", "ref_latent"} & inputs.keywords
        return "hunyuan_video" if is_t2v and self.has_shape(3072, 20, 40, 16) else None
