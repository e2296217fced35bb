from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from comfy_api.latest import io

from ..runtime.methods.learn_profile import LearningMethod
from ..runtime.methods.stores.profile_files import clean_name, fingerprint
from ..runtime.sampling import core_caches
from ..runtime.sampling.plan import with_method
from .inputs import CATEGORY, SPEED_WORDS, model_input, never_cached


class LearnProfile(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SlipstreamLearnProfile",
            display_name="Learn Auto Cache Profile",
            category=CATEGORY,
            search_aliases=[*SPEED_WORDS, "calibrate", "train"],
            description="Learns your model from a few ordinary runs, so that Apply Auto Cache can "
            "go faster at the same fidelity. You get your plain picture, in up to twice the time.",
            inputs=[
                model_input(LearningMethod, "Any model, with the LoRAs that you will use."),
                io.String.Input(
                    "name",
                    default="my_profile",
                    tooltip="Each queue adds to this profile, a file in models/slipstream. "
                    "Give Apply Auto Cache the same name.",
                ),
                io.Vae.Input(
                    "vae",
                    optional=True,
                    tooltip="Decodes trials for the curve. Without it, the latent preview does.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, which samples with no cache.")],
        )

    @classmethod
    def fingerprint_inputs(cls, name: str | None = "", **_: object) -> str:
        """Once the file is deleted or replaced, the same seed has something to teach again."""
        return fingerprint(name) or never_cached()

    @classmethod
    def execute(cls, model: ModelPatcher, name: str, vae: VAE | None = None) -> io.NodeOutput:
        learning = with_method(model, LearningMethod(clean_name(name), vae))
        core_caches.remove_from(learning)
        return io.NodeOutput(learning)
