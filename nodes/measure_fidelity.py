from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from comfy_api.latest import io

from ..runtime.methods.fidelity.method import FidelityMethod
from ..runtime.sampling.plan import with_method
from .inputs import CATEGORY, MEASURING_WORDS, model_input


class MeasureFidelity(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SlipstreamMeasureFidelity",
            display_name="Measure Fidelity",
            category=CATEGORY,
            search_aliases=[*MEASURING_WORDS, "quality", "compare", "psnr", "ssim"],
            description="Shows what a cache costs: samples once more without it, and shows both "
            "pictures with their PSNR, SSIM and measured speed-up. Your result stays the same.",
            inputs=[
                model_input(FidelityMethod, "Any model, before or after a cache node."),
                io.Vae.Input(
                    "vae",
                    optional=True,
                    tooltip="Decodes the two results. Without it, the rough latent preview does.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, which samples exactly as before.")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, vae: VAE | None = None) -> io.NodeOutput:
        return io.NodeOutput(with_method(model, FidelityMethod(vae)))
