from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from comfy_api.latest import io

from ..runtime.methods.cache import with_cache
from ..runtime.methods.speed_up import publishing
from ..runtime.methods.speed_up.method import SpeedUpConfig, SpeedUpMethod
from ..runtime.methods.speed_up.report import MEANINGS
from ..runtime.methods.stores import plans
from ..runtime.methods.stores.identity import weights_of
from ..runtime.options import PINNED, SPEED_UP_NODE
from .inputs import CACHE_WORDS, CATEGORY, model_input


class SpeedUp(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        meanings = " ".join(f"{least} is {words}." for least, words in MEANINGS.items())
        return io.Schema(
            node_id=SPEED_UP_NODE,
            display_name="Speed Up",
            category=CATEGORY,
            search_aliases=["speed up", "faster", "fast", *CACHE_WORDS],
            description="Samples as fast as it can while nine pictures in ten stay as close to the "
            "plain one as you ask. It learns your model as you work, and keeps checking.",
            inputs=[
                model_input(SpeedUpMethod, "Any model, after its LoRAs."),
                io.Vae.Input("vae", tooltip="The VAE that decodes this model's pictures."),
                io.Float.Input(
                    "fidelity",
                    default=SpeedUpConfig.fidelity,
                    min=10.0,
                    max=100.0,
                    step=1.0,
                    tooltip=f"PSNR in dB against the plain picture. {meanings}",
                ),
                io.String.Input(
                    "plan",
                    default="",
                    optional=True,
                    advanced=True,
                    tooltip="What it has learned, for another machine to start from. The node's "
                    "Put into plan button fills it in. Over the API, send back a run's plan.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, which now samples faster.")],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> str:
        publishing.watch_the_queue()  # ComfyUI asks for fingerprints before it runs any node.
        return ""

    @classmethod
    def execute(
        cls, model: ModelPatcher, vae: VAE, fidelity: float = SpeedUpConfig.fidelity, plan: str = ""
    ) -> io.NodeOutput:
        config, is_pinned = SpeedUpConfig(fidelity), plan.lstrip().startswith(PINNED)
        method = SpeedUpMethod(config, vae, weights_of(model), plans.parts_in(plan), is_pinned)
        return io.NodeOutput(with_cache(model, method))
