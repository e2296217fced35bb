from comfy_api.latest import io

from ..runtime.reporting.queue_clock import time_this_queue
from ..runtime.reporting.report import as_json, build_report, save_report
from .inputs import CATEGORY, MEASURING_WORDS, never_cached

DEFAULT_PREFIX = "slipstream/timing"


class TimingReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SlipstreamTimingReport",
            display_name="Timing Report",
            category=CATEGORY,
            search_aliases=[*MEASURING_WORDS, "profiler", "gpu time"],
            description="Reports the steps of every timed or cached sampler that led to its input, "
            "saves them as JSON in the output folder, and shows where the whole queue's time went.",
            inputs=[
                io.AnyType.Input(
                    "after", tooltip="The last sampler's LATENT, or anything that was made from it."
                ),
                io.String.Input(
                    "filename_prefix",
                    default=DEFAULT_PREFIX,
                    tooltip="The start of the JSON file's name, inside the output folder.",
                ),
            ],
            outputs=[io.String.Output(display_name="report", tooltip="The report, as JSON.")],
            hidden=[io.Hidden.dynprompt, io.Hidden.unique_id],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> str:
        time_this_queue()  # ComfyUI asks for fingerprints before it runs any node.
        return never_cached()  # or ComfyUI would replay an old report as new

    @classmethod
    def execute(cls, after: object, filename_prefix: str = DEFAULT_PREFIX) -> io.NodeOutput:
        hidden = cls.hidden  # None where ComfyUI is a library
        report = build_report(hidden and hidden.dynprompt, hidden and hidden.unique_id)
        text = as_json(report)
        files = [save_report(text, filename_prefix)]
        return io.NodeOutput(text, ui={"slipstream_report": [report], "files": files})
