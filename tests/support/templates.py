"""ComfyUI's official templates, as its package installs them."""

import json
from importlib import resources

BROWSER_ONLY = {"Note", "MarkdownNote", "Reroute", "PrimitiveNode"}


def loadable_templates(object_info):
    """By name, those whose nodes this server has. It has no API nodes, so they are all local."""
    folder = resources.files("comfyui_workflow_templates_json") / "templates"
    found = {}
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        workflow = json.loads(path.read_bytes()) if path.name.endswith(".json") else None
        if isinstance(workflow, dict) and "nodes" in workflow:
            subgraphs = workflow.get("definitions", {}).get("subgraphs", [])
            kinds = {node["type"] for graph in (workflow, *subgraphs) for node in graph["nodes"]}
            if kinds <= {*object_info, *BROWSER_ONLY, *(graph["id"] for graph in subgraphs)}:
                found[path.name.removesuffix(".json")] = workflow
    return found
