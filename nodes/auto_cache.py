from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..cache_backends.auto.config import AutoCacheConfig
from ..runtime.methods.auto_cache import AutoCacheMethod
from ..runtime.methods.cache import with_cache
from ..runtime.methods.stores import profile_files
from ..runtime.reporting import journal
from ..runtime.reporting.records import Note, method_report
from .inputs import CACHE_WORDS, CATEGORY, model_input


class ApplyAutoCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SlipstreamAutoCache",
            display_name="Apply Auto Cache",
            category=CATEGORY,
            search_aliases=[*CACHE_WORDS, "easycache", "magcache"],
            description="Samples as much faster as you ask, by forecasting whole steps and "
            "correcting the forecasts afterwards. Lossy. Works on any model.",
            inputs=[
                model_input(AutoCacheMethod, "Any model."),
                io.Float.Input(
                    "speedup",
                    default=AutoCacheConfig.speedup,
                    min=1.0,
                    max=10.0,
                    step=0.1,
                    tooltip="2 runs the model half as often. 1 turns the cache off.",
                ),
                io.String.Input(
                    "profile",
                    default="",
                    optional=True,
                    tooltip="The name that you gave Learn Auto Cache Profile. A profile is more "
                    "faithful at the same speedup, and works at 4 to 8 steps. Empty is none.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, with the cache on.")],
        )

    @classmethod
    def fingerprint_inputs(cls, profile: str | None = "", **_: object) -> str:
        return profile_files.fingerprint(profile)

    @classmethod
    def execute(
        cls, model: ModelPatcher, speedup: float = AutoCacheConfig.speedup, profile: str = ""
    ) -> io.NodeOutput:
        name = profile_files.clean_name(profile) if profile.strip() else ""
        learned = profile_files.read(name) if name else None
        method = AutoCacheMethod(AutoCacheConfig(speedup, name), learned)
        ui = None
        if name and learned is None:  # The user should not have to wait for the run to hear it.
            text = f"it will use the default policy, because {profile_files.why_missing(name)}."
            journal.log(warning := method_report("Auto Cache:", Note(text, is_warning=True)))
            ui = {"slipstream_warning": [warning]}
        return io.NodeOutput(with_cache(model, method), ui=ui)
