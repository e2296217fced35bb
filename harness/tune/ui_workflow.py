"""Makes a variant's change in a workflow's UI format, and leaves all else as it was saved."""

import copy
from collections.abc import Iterator
from typing import Any

from ..api.client import Prompt
from ..errors import HarnessError
from ..graphs.conversion import BYPASS, Json, converted, graphs_of, link_ends
from ..graphs.edits import is_link
from .variants import Variant, applied, every_cache, uncached


def with_variant(workflow: Json, variant: Variant, object_info: Json) -> Json:
    # Without the demo's own node, which the user's ComfyUI lacks.
    info = {kind: schema for kind, schema in object_info.items() if kind != "DemoInputCopy"}
    workflow = copy.deepcopy(workflow)
    before, caches = uncached(_prompt(workflow, info), info), every_cache(info)
    wanted = applied(before, variant, info)
    for node in _nodes(workflow):
        if node["type"] in caches and not node.get("mode"):
            node["mode"] = BYPASS
    _set_values(workflow, _changed_values(before, wanted), info)
    added = {key: node for key, node in wanted.items() if key not in before}
    done: set[int] = set()  # a subgraph's instances share its nodes
    for key in before:
        source = wanted[key]["inputs"].get("model")
        if is_link(source) and source[0] in added:
            graph, sampler = _find(workflow, key)
            if id(sampler) not in done:
                _insert_before(workflow, graph, sampler, added[source[0]])
            done.add(id(sampler))
    if structure_of(_prompt(workflow, info)) != structure_of(wanted):
        raise HarnessError("the change cannot be made in it without changing something else")
    return workflow


def _prompt(workflow: Json, info: Json) -> Prompt:
    return converted(workflow, info, draw_wildcards=False)


def _nodes(workflow: Json) -> Iterator[Json]:
    return (node for graph in graphs_of(workflow) for node in graph["nodes"])


def _changed_values(old: Prompt, new: Prompt) -> dict[tuple[str, str], tuple[Any, Any]]:
    return {
        (key, name): (value, new[key]["inputs"].get(name))
        for key in old.keys() & new.keys()
        for name, value in old[key]["inputs"].items()
        if not is_link(value) and new[key]["inputs"].get(name) != value
    }


def _set_values(
    workflow: Json, changes: dict[tuple[str, str], tuple[Any, Any]], info: Json
) -> None:
    """A value may be kept on its node, on a subgraph around it, or on a primitive node.

    So this tries each widget that holds it, and keeps those that change only what is wanted.
    """
    for old, new in dict.fromkeys(changes.values()):
        for values in (node.get("widgets_values") or [] for node in _nodes(workflow)):
            for slot in list(values) if isinstance(values, dict) else range(len(values)):
                if values[slot] == old and type(values[slot]) is type(old):
                    before, values[slot] = _prompt(workflow, info), new
                    effect = _changed_values(before, _prompt(workflow, info))
                    if not effect or any(changes.get(key) != effect[key] for key in effect):
                        values[slot] = old


def _find(workflow: Json, key: str) -> tuple[Json, Json]:
    """Returns the graph and the node that an id in a prompt, such as "12:3", names."""
    subgraphs = {graph.get("id"): graph for graph in graphs_of(workflow)}
    graph = workflow
    *instances, last = key.split(":")
    for instance in instances:
        graph = subgraphs[next(n["type"] for n in graph["nodes"] if str(n["id"]) == instance)]
    return graph, next(node for node in graph["nodes"] if str(node["id"]) == last)


def _insert_before(workflow: Json, graph: Json, sampler: Json, new: Json) -> None:
    node_id, link_id = _new_ids(workflow)
    slot, socket = next((i, s) for i, s in enumerate(sampler["inputs"]) if s["name"] == "model")
    old = next(link for link in graph["links"] if link and link_ends(link)[0] == socket["link"])
    if isinstance(old, dict):  # as in subgraphs
        origin = {"id": link_id, "origin_id": node_id, "origin_slot": 0}
        graph["links"].append({**old, **origin})
        old.update(target_id=node_id, target_slot=0)
    else:
        graph["links"].append([link_id, node_id, 0, sampler["id"], slot, "MODEL"])
        old[3:5] = node_id, 0
    position = sampler["pos"]
    left, top = position.values() if isinstance(position, dict) else position
    graph["nodes"].append(
        {
            "id": node_id,
            "type": new["class_type"],
            "pos": [left, top - 60],
            "size": [320, 190],
            "flags": {"collapsed": True},  # so that it covers no other node
            "order": sampler.get("order", 0),
            "mode": 0,
            "inputs": [{"name": "model", "type": "MODEL", "link": socket["link"]}],
            "outputs": [{"name": "MODEL", "type": "MODEL", "links": [link_id]}],
            "properties": {"Node name for S&R": new["class_type"]},
            # `before_samplers` has listed every widget, in the schema's order.
            "widgets_values": [value for name, value in new["inputs"].items() if name != "model"],
        }
    )
    socket["link"] = link_id


def _new_ids(workflow: Json) -> tuple[int, int]:
    """Allots a new node id and link id. The front end counts them over all graphs together."""
    graphs = list(graphs_of(workflow))
    nodes = [node["id"] for node in _nodes(workflow) if isinstance(node["id"], int)]
    links = [link_ends(link)[0] for graph in graphs for link in graph["links"] if link]
    node_id = workflow["last_node_id"] = max(workflow.get("last_node_id", 0), *nodes) + 1
    link_id = workflow["last_link_id"] = max(workflow.get("last_link_id", 0), *links) + 1
    for graph in graphs:
        graph.get("state", {}).update(lastNodeId=node_id, lastLinkId=link_id)
    return node_id, link_id


def structure_of(prompt: Prompt) -> list[int]:
    """Returns hashes that are equal for prompts that differ only in their nodes' ids and titles."""
    hashes: dict[str, int] = {}

    def of(key: str) -> int:
        if key not in hashes:
            node = prompt.get(key, {"class_type": "", "inputs": {}})
            inputs = {n: (of(v[0]), v[1]) if is_link(v) else v for n, v in node["inputs"].items()}
            hashes[key] = hash((node["class_type"], repr(sorted(inputs.items()))))
        return hashes[key]

    return sorted(map(of, prompt))
