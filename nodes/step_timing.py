from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..runtime.methods.timing import Timing
from ..runtime.sampling.plan import with_method
from .inputs import CATEGORY, MEASURING_WORDS, model_input, never_cached


class StepTiming(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SlipstreamStepTiming",
            display_name="Per-Step Timing",
            category=CATEGORY,
            search_aliases=[*MEASURING_WORDS, "profiler", "gpu time"],
            description="Times every step of the samplers that use this model, with or without a "
            "cache. Add Timing Report after the sampler to save the numbers.",
            inputs=[
                model_input(Timing, "Any model, before or after a cache node."),
                io.Boolean.Input(
                    "always_resample",
                    default=False,
                    optional=True,
                    advanced=True,
                    tooltip="Sample and measure on every queue, even when nothing has changed and "
                    "ComfyUI would reuse its earlier result.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, which samples exactly as before.")],
        )

    @classmethod
    def fingerprint_inputs(cls, always_resample: bool = False, **_: object) -> str:
        return never_cached() if always_resample else ""

    @classmethod
    def execute(cls, model: ModelPatcher, always_resample: bool = False) -> io.NodeOutput:
        return io.NodeOutput(with_method(model, Timing()))
