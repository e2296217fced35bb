from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..cache_backends.cache_dit import CALIBRATORS, SCM_POLICIES, SCM_PRESETS, CacheDiTConfig
from ..runtime.methods.cache import with_cache
from ..runtime.methods.cache_dit import CacheDiTMethod
from .inputs import CACHE_WORDS, CATEGORY, cache_device, model_input, window

DEFAULTS = CacheDiTConfig()


def _count(
    name: str, least: int, tooltip: str, most: int = 1000, rare: bool = False
) -> io.Int.Input:
    default = getattr(DEFAULTS, name)
    return io.Int.Input(
        name, default=default, min=least, max=most, tooltip=tooltip, optional=rare, advanced=rare
    )


def _choice(
    name: str, options: tuple[str, ...], tooltip: str, rare: bool = False
) -> io.Combo.Input:
    default = getattr(DEFAULTS, name)
    return io.Combo.Input(
        name, options=list(options), default=default, tooltip=tooltip, optional=rare, advanced=rare
    )


class ApplyCacheDiT(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SlipstreamCacheDiT",
            display_name="Apply Cache-DiT (Fn/Bn/warmup/rdt)",
            category=CATEGORY,
            search_aliases=[*CACHE_WORDS, "first block cache", "fbcache"],
            description="Samples faster by running the first blocks, and skipping the rest when "
            "those barely changed. Lossy: a higher rdt is faster and less faithful.",
            inputs=[
                model_input(
                    CacheDiTMethod,
                    "A transformer: FLUX, Wan, Qwen-Image, Z-Image, LTX and others.",
                ),
                _count("Fn", 1, "How many first blocks always run. The decision rests on them."),
                _count("Bn", 0, "How many last blocks always run, to refine a reused step."),
                _count("warmup", 0, "How many of this sampler's first steps always compute."),
                io.Float.Input(
                    "rdt",
                    default=DEFAULTS.rdt,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    tooltip="Residual diff threshold: reuse while the first blocks' result differs "
                    "from the last computed step's by less. 0 is off; 1 always reuses.",
                ),
                _count(
                    "max_continuous_cached_steps",
                    -1,
                    "Compute after this many reused steps in a row. -1 is no limit.",
                ),
                _choice(
                    "calibrator",
                    CALIBRATORS,
                    "Forecast the skipped blocks' result instead of repeating it. Usually more "
                    "faithful, and holds more memory: taylorseer the least, dmd by far the most.",
                ),
                _count(
                    "taylorseer_order", 1, "How many derivatives taylorseer uses.", 4, rare=True
                ),
                _count(
                    "max_cached_steps",
                    -1,
                    "Reuse at most this many steps in a run. -1 is no limit.",
                    rare=True,
                ),
                _choice(
                    "scm_preset",
                    SCM_PRESETS,
                    "Steps computation mask: a pattern of steps that must compute. It replaces "
                    "warmup, and needs 4, 6, or at least 8 steps.",
                    rare=True,
                ),
                _choice(
                    "scm_policy",
                    SCM_POLICIES,
                    "On the preset's other steps, 'dynamic' decides by rdt and the limits; "
                    "'static' always reuses.",
                    rare=True,
                ),
                cache_device(optional=True),
                *window("the model's noise range, as ControlNet counts it", rare=True),
            ],
            outputs=[io.Model.Output(tooltip="The model, with the cache on.")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(with_cache(model, CacheDiTMethod(CacheDiTConfig(**settings))))
