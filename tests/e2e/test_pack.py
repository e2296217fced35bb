"""The pack as ComfyUI's loader sees it."""

import json
import subprocess
import sys

from slipstream.harness.host import PACK_ROOT
from support.graphs import SAMPLES

LOAD_ONLY_THE_PACK = """
import asyncio, pathlib, sys
sys.path.insert(0, sys.argv[1])
from comfy.cli_args import args
args.cpu = True
import comfy_config.config_parser, nodes
before = set(sys.modules)
assert asyncio.run(nodes.load_custom_node(sys.argv[2]))
ours = sys.argv[2].replace(".", "_x_")  # as ComfyUI names a pack
print(*{name.split(".")[0] for name in set(sys.modules) - before if ours not in name})
"""


def our_nodes(server):
    return {
        name: node
        for name, node in server.client.object_info.items()
        if node["category"] == "slipstream" and node["name"] == name
    }


def test_every_input_has_a_tooltip(server):
    for name, node in our_nodes(server).items():
        for field, (_, options) in (
            node["input"].get("required", {}) | node["input"].get("optional", {})
        ).items():
            assert options.get("tooltip"), f"{name}.{field}"


def test_released_nodes_keep_their_inputs_in_order(server):
    """Shared workflows store ids, input names and widget positions. New inputs go last."""
    nodes = our_nodes(server)
    for name, released in json.loads((SAMPLES / "nodes_v1.json").read_bytes()).items():
        order = nodes[name]["input_order"]
        assert order.get("required", []) == released["required"]
        assert order.get("optional", [])[: len(released["optional"])] == released["optional"]
        assert nodes[name]["output"][: len(released["output"])] == released["output"]


def test_loading_the_pack_imports_no_library_of_its_own(pytestconfig, tmp_path):
    """That is what keeps ComfyUI's start quick: cache-dit alone takes seconds."""
    command = [sys.executable, "-c", LOAD_ONLY_THE_PACK, pytestconfig.host.root, PACK_ROOT]
    imported = subprocess.check_output(command, cwd=tmp_path, text=True).split("\n")[-2].split()
    assert set(imported) <= {
        *sys.stdlib_module_names,
        "_statistics",
        "comfy_api",
        "comfy_execution",
    }
