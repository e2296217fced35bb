"""Runs workflows that hold another pack's cache node, where that pack is missing."""

import logging
from typing import TYPE_CHECKING, Any

from comfy_api.latest import ComfyAPI, io

from ...runtime.reporting.events import prompt_server
from .old_nodes import OLD_NODES

if TYPE_CHECKING:
    from aiohttp.web import Request, Response


async def register_replacements() -> None:
    server = prompt_server()
    if server is None:
        return
    server.add_on_prompt_handler(_replace_old_nodes)
    server.routes.post("/slipstream/replacement")(_describe_replacement)
    for old_id, old in OLD_NODES.items():
        names = {"model": "model", **old.same}
        mapping = [{"new_id": new, "old_id": name} for name, new in names.items()]
        outputs = [{"new_idx": 0, "old_idx": 0}]
        replacement = io.NodeReplace(old.new_id, old_id, list(old.widgets), mapping, outputs)
        await ComfyAPI().node_replacement.register(replacement)


async def _describe_replacement(request: "Request") -> "Response":
    """Translates a node for web/old_workflows.js, since Replace Node can only copy values."""
    from aiohttp import web  # ComfyUI as a library has no server

    node = await request.json()
    if (old := OLD_NODES.get(node.get("type"))) is None:
        return web.json_response(None)
    inputs = dict(zip(old.widgets, node.get("widgets_values") or (), strict=False))
    inputs |= {name: [name] for name in node.get("linked", ())}  # The page knows where each leads.
    answer = {"type": old.new_id, "inputs": old.inputs(inputs), "note": old.changes(inputs)}
    return web.json_response(answer)


def _replace_old_nodes(request: dict[str, Any]) -> dict[str, Any]:
    from nodes import NODE_CLASS_MAPPINGS  # ComfyUI's

    for node in request.get("prompt", {}).values():
        old_id = node.get("class_type")
        if old_id in OLD_NODES and old_id not in NODE_CLASS_MAPPINGS:
            old, inputs = OLD_NODES[old_id], node.get("inputs", {})
            node.update(class_type=old.new_id, inputs=old.inputs(inputs))
            if changes := old.changes(inputs):
                log = logging.getLogger("slipstream")
                log.warning("Slipstream runs %s as %s. %s.", old_id, old.new_id, changes)
    return request
