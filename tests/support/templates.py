"""ComfyUI's official templates, as its package installs them."""

import copy
import json
from importlib import resources

from slipstream.harness.demo.swap import SIZES
from slipstream.harness.graphs.edits import feeding
from slipstream.harness.tune.ui_workflow import structure_of

FOLDER = resources.files("comfyui_workflow_templates_json") / "templates"
BROWSER_ONLY = {"Note", "MarkdownNote", "Reroute", "PrimitiveNode"}
# No node reads the first two, and the page uploads the last anew whenever it loads.
PAGE_S_OWN = {"ImageCompare": "compare_view", "SaveGLB": "image", "Painter": "mask"}


def loadable_templates(object_info):
    """By name, those whose nodes this server has. It has no API nodes, so they are all local."""
    found = {}
    for path in sorted(FOLDER.iterdir(), key=lambda path: path.name):
        workflow = json.loads(path.read_bytes()) if path.name.endswith(".json") else None
        if isinstance(workflow, dict) and "nodes" in workflow:
            subgraphs = workflow.get("definitions", {}).get("subgraphs", [])
            kinds = {node["type"] for graph in (workflow, *subgraphs) for node in graph["nodes"]}
            if kinds <= {*object_info, *BROWSER_ONLY, *(graph["id"] for graph in subgraphs)}:
                found[path.name.removesuffix(".json")] = workflow
    return found


def comparable(prompt, info):
    """What feeds an output, without ids: the front end renumbers where two subgraphs share one."""
    outputs = (key for key, node in prompt.items() if info[node["class_type"]]["output_node"])
    prompt = {key: copy.deepcopy(prompt[key]) for key in feeding(prompt, outputs)}
    for node in prompt.values():
        node["inputs"].pop(PAGE_S_OWN.get(node["class_type"]), None)
        for name, value in node["inputs"].items():
            if isinstance(value, float) and value.is_integer():
                node["inputs"][name] = int(value)
    return structure_of(prompt)


def usage_by_name():
    index = json.loads((FOLDER / "index.json").read_bytes())
    return {each["name"]: each.get("usage", 0) for group in index for each in group["templates"]}


def official(name):
    return json.loads((FOLDER / f"{name}.json").read_bytes())


def load_on_demo_models(comfy, name):
    """Opens Z-Image's or Wan's official template, and swaps its loaders as a user would."""
    family = "wan" if "wan" in name else "flux"
    side, file = SIZES[family]["width"], f"demo_{family}.safetensors"
    values = {"width": side, "height": side, "unet_name": file, "unet_name_1": file}
    values |= {"text": "a red ball on grass moves left", "value": 0.5}  # The last is Wan's seconds.
    comfy.load(official(name))
    comfy.page.evaluate(
        """([family, values]) => {
            const holder = app.graph.nodes.find((node) => node.subgraph), graph = holder.subgraph;
            for (const each of holder.widgets) each.value = values[each.name] ?? each.value;
            for (const node of [...graph.nodes]) {
                if (node.type.startsWith("LoraLoader")) node.mode = 4;
                if (!["CLIPLoader", "VAELoader"].includes(node.type)) continue;
                const demo = LiteGraph.createNode(`Demo${node.type}`);
                demo.pos = [...node.pos];
                graph.add(demo);
                if (node.type === "VAELoader") demo.widgets[0].value = family;
                for (const link of node.outputs[0].links.map((id) => graph.getLink(id)))
                    demo.connect(0, graph.getNodeById(link.target_id), link.target_slot);
                graph.remove(node);
            }
        }""",
        [family, values],
    )
