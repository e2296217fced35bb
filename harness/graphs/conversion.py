"""From UI format to a prompt: comfy-cli's converter, brought into line with the front end."""

import copy
import logging
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from typing import Any

from ...runtime.options import SAVED_PLAN
from ..api.client import Prompt
from ..errors import HarnessError
from .edits import is_link

Json = dict[str, Any]
BYPASS = 4  # a node's mode
LINK_FIELDS = ("id", "origin_id", "origin_slot", "target_id", "target_slot", "type")
BROADCAST_ENDS = ("upstream", "downstream", "controller")


def is_ui_format(workflow: Any) -> bool:
    return isinstance(workflow, dict) and isinstance(workflow.get("nodes"), list)


def graphs_of(workflow: Json) -> Iterator[Json]:
    """Yields the workflow, and the definition of each of its subgraphs."""
    yield workflow
    for subgraph in (workflow.get("definitions") or {}).get("subgraphs") or ():
        yield from graphs_of(subgraph)


def converted(workflow: Json, object_info: Json, draw_wildcards: bool = True) -> Prompt:
    """Converts UI format to a prompt. `draw_wildcards` resolves a text such as "{red|blue}"."""
    from comfy_cli.workflow_to_api import process_dynamic_prompt

    workflow = copy.deepcopy(workflow)
    try:
        for graph in graphs_of(workflow):
            _add_broadcast_links(graph, workflow)
            _prepare(graph)
        kinds = {node.get("type") for graph in graphs_of(workflow) for node in graph["nodes"]}
        prompt = _by_comfy_cli(workflow, _plain_schemas(object_info, kinds))
        subgraphs = {graph["id"]: graph for graph in graphs_of(workflow) if graph is not workflow}
        nodes = dict(_nodes_by_key(workflow, subgraphs))
        _apply_primitives(prompt, nodes)
        promoted = _spread_promoted_values(prompt, nodes, subgraphs)
    except (TypeError, AttributeError, KeyError, IndexError, RecursionError) as error:
        raise HarnessError(
            f"This workflow is damaged ({type(error).__name__}: {error})."
        ) from error
    for key, node in prompt.items():
        inputs, specs = node["inputs"], _specs(object_info.get(node["class_type"], {}).get("input"))
        _fill_nested_defaults(inputs, specs)
        if plan := (nodes.get(key, {}).get("properties") or {}).get(SAVED_PLAN):
            node.setdefault("_meta", {})[SAVED_PLAN] = plan
        if node["class_type"] == "CustomCombo":
            _fill_custom_combo(inputs, nodes[key])
        for name, (_, options) in specs.items():
            is_own_text = isinstance(inputs.get(name), str) and (key, name) not in promoted
            if draw_wildcards and is_own_text and options.get("dynamicPrompts"):
                inputs[name] = process_dynamic_prompt(inputs[name])
    return prompt


def _specs(declared: Json | None) -> dict[str, tuple[Any, Json]]:
    """Returns each declared input's type and options, by name."""
    groups = ((declared or {}).get(group) or {} for group in ("required", "optional"))
    return {
        name: (spec[0], spec[1] if len(spec) > 1 and isinstance(spec[1], dict) else {})
        for group in groups
        for name, spec in group.items()
        if spec
    }


def _plain_schemas(object_info: Json, kinds: set[str]) -> Json:
    """Keeps comfy-cli from drawing wildcards, and from giving a bare socket a default."""
    schemas = object_info | {k: copy.deepcopy(object_info[k]) for k in kinds & object_info.keys()}
    for kind in kinds & schemas.keys():
        for _, options in _specs(schemas[kind].get("input")).values():
            options.pop("dynamicPrompts", None)
            if options.get("forceInput"):
                options.pop("default", None)
    return schemas


def link_ends(link: Json | list[Any]) -> tuple[Any, ...]:
    """Returns a link's id, origin, origin slot, target and target slot, from either format."""
    return tuple(link[f] for f in LINK_FIELDS[:5]) if isinstance(link, dict) else tuple(link[:5])


def broadcast_links(graph: Json) -> dict[tuple[str, int], tuple[Any, int]]:
    """Maps an empty input to the output that Use Everywhere gives it, each as an id and a slot."""
    nodes, found = {str(node["id"]): node for node in graph["nodes"]}, {}
    for link in (graph.get("extra") or {}).get("ue_links") or ():
        source, user, sender = (nodes.get(str(link.get(end))) for end in BROADCAST_ENDS)
        if source and user and sender and sender.get("mode", 0) == 0:
            slot, inputs = link["downstream_slot"], user.get("inputs") or ()
            if 0 <= slot < len(inputs) and inputs[slot].get("link") is None:
                found[str(user["id"]), slot] = source["id"], link["upstream_slot"]
    return found


def _add_broadcast_links(graph: Json, workflow: Json) -> None:
    nodes = {str(node["id"]): node for node in graph["nodes"]}
    for (user, slot), (source, output) in broadcast_links(graph).items():
        links = (link for each in graphs_of(workflow) for link in each.get("links") or () if link)
        socket, new = nodes[user]["inputs"][slot], 1 + max([0, *(link_ends(k)[0] for k in links)])
        link = [new, source, output, nodes[user]["id"], slot, socket.get("type")]
        graph["links"] = [*(graph.get("links") or ()), as_link_of(graph, workflow, link)]
        socket["link"] = new


def as_link_of(graph: Json, workflow: Json, link: list[Any]) -> Json | list[Any]:
    is_listed = graph is workflow and graph.get("version") != 1
    return link if is_listed else dict(zip(LINK_FIELDS, link, strict=True))


def _prepare(graph: Json) -> None:
    """Cuts a bypassed node's links of types that it does not take, which comfy-cli would keep."""
    cut: set[int] = set()
    for node in graph["nodes"]:
        if node.get("type") == "Reroute (rgthree)":
            node["type"] = "Reroute"
        if node.get("mode") == BYPASS:
            taken = {kind for socket in node.get("inputs") or () for kind in _types(socket)}
            for socket in node.get("outputs") or ():
                if "*" not in taken | _types(socket) and not taken & _types(socket):
                    cut.update(socket.get("links") or ())
    graph["links"] = [
        link for link in graph.get("links") or () if link and link_ends(link)[0] not in cut
    ]


def _types(socket: Json) -> set[str]:
    return set(str(socket.get("type") or "*").upper().split(","))


def _nodes_by_key(graph: Json, subgraphs: Json, prefix: str = "") -> Iterator[tuple[str, Json]]:
    """Yields each node with its id in a prompt. A subgraph's instance follows the nodes in it."""
    for node in graph["nodes"]:
        if node.get("type") in subgraphs:
            yield from _nodes_by_key(subgraphs[node["type"]], subgraphs, f"{prefix}{node['id']}:")
        yield f"{prefix}{node['id']}", node


def _apply_primitives(prompt: Prompt, nodes: dict[str, Json]) -> None:
    """Writes each primitive node's value over the copy in the widget that it feeds."""
    values = {
        (key.rpartition(":")[0], link): node["widgets_values"][0]
        for key, node in nodes.items()
        if node.get("type") == "PrimitiveNode" and node.get("widgets_values")
        for socket in node.get("outputs") or ()
        for link in socket.get("links") or ()
    }
    for key in prompt.keys() & nodes.keys():
        for socket in nodes[key].get("inputs") or ():
            if (place := (key.rpartition(":")[0], socket.get("link"))) in values:
                prompt[key]["inputs"][socket["name"]] = values[place]


def _spread_promoted_values(
    prompt: Prompt, nodes: dict[str, Json], subgraphs: Json
) -> set[tuple[str, str]]:
    """Copies each subgraph widget's value to all the inputs that it feeds, and returns those."""

    def targets(key: str, name: str) -> Iterator[tuple[str, Json]]:
        subgraph = subgraphs[nodes[key]["type"]]
        links = {ends[0]: ends for ends in map(link_ends, subgraph["links"])}
        ids = (i for own in subgraph["inputs"] if own["name"] == name for i in own["linkIds"])
        for *_, target, slot in (links[i] for i in ids if i in links):
            inner = nodes.get(f"{key}:{target}", {})
            for socket in (inner.get("inputs") or [])[int(slot) :][:1]:
                if inner["type"] in subgraphs:
                    yield from targets(f"{key}:{target}", socket["name"])
                elif f"{key}:{target}" in prompt:
                    yield f"{key}:{target}", socket

    promoted = set()
    for key in (key for key, node in nodes.items() if node.get("type") in subgraphs):
        linked = {s["name"] for s in nodes[key].get("inputs") or () if s.get("link") is not None}
        for own in subgraphs[nodes[key]["type"]].get("inputs") or ():
            fed = [] if own["name"] in linked else list(targets(key, own["name"]))
            values = (prompt[k]["inputs"].get(s["name"]) for k, s in fed if s.get("widget"))
            if (value := next(values, None)) is not None and not is_link(value):
                for target, socket in fed:
                    prompt[target]["inputs"][socket["name"]] = value
                    promoted.add((target, socket["name"]))
    return promoted


def _fill_nested_defaults(
    inputs: Json, specs: dict[str, tuple[Any, Json]], prefix: str = ""
) -> None:
    """Fills in defaults for inputs that a combo's option gained since the workflow was saved."""
    for name, (kind, options) in specs.items():
        choices = options.get("options", []) if kind == "COMFY_DYNAMICCOMBO_V3" else []
        default = options.get("default", choices[0]["key"] if choices else None)
        if prefix and default is not None and not options.get("forceInput"):
            inputs.setdefault(prefix + name, default)
        for choice in choices:
            if choice["key"] == inputs.get(prefix + name):
                _fill_nested_defaults(inputs, _specs(choice["inputs"]), f"{prefix}{name}.")


def _fill_custom_combo(inputs: Json, node: Json) -> None:
    """Fills in a CustomCombo's widgets, which the page adds and the node's schema does not list."""
    options = list(node.get("widgets_values") or ())[2:]
    inputs.update({f"option{number}": option for number, option in enumerate(options, 1)})
    if inputs.get("choice") in options:
        inputs["index"] = options.index(inputs["choice"])


def _by_comfy_cli(workflow: Json, object_info: Json) -> Prompt:
    from comfy_cli import workflow_to_api

    # The converter logs what it cannot convert, and goes on without it.
    complaints = BufferingHandler(capacity=10_000)
    complaints.setLevel(logging.ERROR)
    workflow_to_api.logger.addHandler(complaints)
    try:
        prompt: Prompt = workflow_to_api.convert_ui_to_api(workflow, object_info)
    except (workflow_to_api.WorkflowConversionError, TypeError, AttributeError, KeyError) as error:
        raise HarnessError(f"comfy-cli cannot convert this workflow: {error}") from error
    finally:
        workflow_to_api.logger.removeHandler(complaints)
    if complaints.buffer:
        cause = complaints.buffer[0].getMessage()
        raise HarnessError(f"comfy-cli cannot convert this workflow: {cause}")
    return prompt
