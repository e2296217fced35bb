import hashlib
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..cache_backends.coefficients import POLYNOMIALS
from ..cache_backends.teacache import AUTO, SELF_CALIBRATING, TeaCacheConfig
from ..runtime.methods import calibrations
from ..runtime.methods.cache import with_cache
from ..runtime.methods.teacache import TeaCacheMethod
from .inputs import CACHE_WORDS, CATEGORY, cache_device, model_input, window


class ApplyTeaCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        defaults = TeaCacheConfig()
        return io.Schema(
            node_id="SlipstreamTeaCache",
            display_name="Apply TeaCache",
            category=CATEGORY,
            search_aliases=[*CACHE_WORDS, "tea cache"],
            description="Samples faster by skipping every block on steps whose output would "
            "barely change. Lossy: a higher threshold is faster and less faithful.",
            inputs=[
                model_input(
                    TeaCacheMethod,
                    "A transformer: FLUX, Wan, Qwen-Image, Z-Image, LTX and others.",
                ),
                io.Combo.Input(
                    "model_type",
                    options=[AUTO, SELF_CALIBRATING, *POLYNOMIALS],
                    default=defaults.model_type,
                    tooltip="Which polynomial estimates the change. 'auto' takes the one published "
                    "for this model, and calibrates itself while sampling where there is none.",
                ),
                io.Float.Input(
                    "rel_l1_thresh",
                    default=defaults.rel_l1_thresh,
                    min=0.0,
                    max=10.0,
                    step=0.01,
                    tooltip="Skip while the estimated change since the last computed step is under "
                    "this. 0 turns the cache off. Published: FLUX 0.25 to 0.6, Wan 0.15 to 0.3.",
                ),
                *window("the sampler's steps"),
                cache_device(),
                io.Int.Input(
                    "max_consecutive_skips",
                    default=defaults.max_consecutive_skips,
                    min=-1,
                    max=1000,
                    optional=True,
                    advanced=True,
                    tooltip="Compute after this many skips in a row. -1 is no limit.",
                ),
                io.Combo.Input(
                    "calibration",
                    options=calibrations.available(),
                    default=calibrations.NONE,
                    optional=True,
                    advanced=True,
                    tooltip="A polynomial that `slipstream calibrate` fitted for your model, from "
                    "the models/slipstream folder. It takes the place of model_type.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, with the cache on.")],
        )

    @classmethod
    def fingerprint_inputs(cls, calibration: str = calibrations.NONE, **_: object) -> str:
        return hashlib.sha256(calibrations.content(calibration)).hexdigest()

    @classmethod
    def execute(
        cls, model: ModelPatcher, calibration: str = calibrations.NONE, **settings: Any
    ) -> io.NodeOutput:
        config = TeaCacheConfig(**settings, calibration=calibrations.read(calibration))
        return io.NodeOutput(with_cache(model, TeaCacheMethod(config)))
