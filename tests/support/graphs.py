"""Workflows, prompts and results, as the end-to-end tests need them."""

import json
import os
import shutil
from unittest import mock

import psutil

from slipstream.harness.demo.swap import SIZED_NODES, SIZES
from slipstream.harness.host import PACK_ROOT

WORKFLOWS = PACK_ROOT / "workflows"
SAMPLES = PACK_ROOT / "tests" / "samples"


def small_batches():
    """The demo samples many pictures at once to time them, which a test of wiring does not need."""
    batches = {"flux": 2, "wan": 1}
    return mock.patch.dict(SIZES, {k: SIZES[k] | {"batch_size": n} for k, n in batches.items()})


def empty_store(server):
    folder = server.folder / "models" / "slipstream" / "speed_up"
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def node_id(prompt, class_type):
    return next(key for key, node in prompt.items() if node["class_type"] == class_type)


def report_of(execution):
    (report,) = (
        r for output in execution.outputs.values() for r in output.get("slipstream_report", [])
    )
    return report


def ui_on_demo_models(name, prompt):
    """An example in UI format, with the loaders and sizes of its demo `prompt`."""
    workflow = json.loads((WORKFLOWS / f"{name}.json").read_bytes())
    for node in workflow["nodes"]:
        if "Load" in node["type"] or node["type"] in SIZED_NODES:
            demo = prompt[str(node["id"])]
            values = [value for value in demo["inputs"].values() if not isinstance(value, list)]
            node.update(type=demo["class_type"], widgets_values=values, properties={})
    return workflow


def ui_node(workflow, kind):
    return next(node for node in workflow["nodes"] if node["type"] == kind)


def with_old_node(workflow, kind, widgets):
    """The TeaCache example as another pack's user saved it."""
    node = ui_node(workflow, "SlipstreamTeaCache")
    node.update(type=kind, widgets_values=widgets, properties={"Node name for S&R": kind})
    return workflow


def offline_comfy_cli(home):
    """An environment in which comfy-cli stays on this machine and out of the user's settings."""
    (home / "knowledge").touch()
    switches = (
        "DO_NOT_TRACK",
        "COMFY_NO_UPDATE_CHECK",
        "COMFY_CLI_NO_REMOTE_REFRESH",
        "COMFY_NO_WATCH",
    )
    places = {"HOME": home, "USERPROFILE": home, "COMFY_KNOWLEDGE_FILE": home / "knowledge"}
    return os.environ | dict.fromkeys(switches, "1") | {k: str(v) for k, v in places.items()}


def ended(processes):
    _, alive = psutil.wait_procs(processes, timeout=5)
    return processes and all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def in_a_loop(prompt, passes, kind="KSampler", carried="latent_image"):
    """Puts the node between the two ends of the loop in support/look_alikes."""
    body = node_id(prompt, kind)
    for node in prompt.values():
        node["inputs"] |= {k: ["91", 0] for k, v in node["inputs"].items() if v == [body, 0]}
    start = {"item": prompt[body]["inputs"][carried], "passes": passes}
    prompt[body]["inputs"][carried] = ["90", 0]
    return prompt | {
        "90": {"class_type": "LoopStart", "inputs": start},
        "91": {"class_type": "LoopEnd", "inputs": {"item": [body, 0], "done": ["90", 1]}},
    }
