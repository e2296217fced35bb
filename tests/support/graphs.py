"""Looking things up in prompts and results."""

from slipstream.harness.host import PACK_ROOT

WORKFLOWS = PACK_ROOT / "workflows"
SAMPLES = PACK_ROOT / "tests" / "samples"


def node_id(prompt, class_type):
    return next(key for key, node in prompt.items() if node["class_type"] == class_type)


def report_of(execution):
    (report,) = (
        r for output in execution.outputs.values() for r in output.get("slipstream_report", [])
    )
    return report
