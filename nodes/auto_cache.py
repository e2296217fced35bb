from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..cache_backends.auto.config import AutoCacheConfig
from ..runtime.methods.auto_cache.method import AutoCacheMethod
from ..runtime.methods.cache import with_cache
from .inputs import CATEGORY


class ApplyAutoCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SlipstreamAutoCache",
            display_name="Apply Auto Cache",
            category=CATEGORY,
            description="Samples as much faster as you ask, by forecasting whole steps and "
            "correcting the forecasts afterwards. Lossy. Works on any model.",
            inputs=[
                io.Model.Input("model", tooltip="Any model."),
                io.Float.Input(
                    "speedup",
                    default=AutoCacheConfig.speedup,
                    min=1.0,
                    max=10.0,
                    step=0.1,
                    tooltip="2 runs the model half as often. 1 turns the cache off.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, with the cache on.")],
        )

    @classmethod
    def execute(
        cls, model: ModelPatcher, speedup: float = AutoCacheConfig.speedup
    ) -> io.NodeOutput:
        return io.NodeOutput(with_cache(model, AutoCacheMethod(AutoCacheConfig(speedup))))
