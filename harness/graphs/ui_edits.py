"""Adds nodes and links to a workflow in UI format, also across the edges of subgraphs."""

import uuid
from collections.abc import Iterator
from typing import Any

from ..api.client import Prompt
from .conversion import Json, as_link_of, broadcast_links, converted, graphs_of, link_ends
from .edits import is_link

INPUTS, OUTPUTS = -10, -20  # A subgraph's edges have these ids.


def nodes_of(workflow: Json) -> Iterator[Json]:
    return (node for graph in graphs_of(workflow) for node in graph["nodes"])


def changed_values(old: Prompt, new: Prompt) -> dict[tuple[str, str], tuple[Any, Any]]:
    return {
        (key, name): (value, new[key]["inputs"].get(name))
        for key in old.keys() & new.keys()
        for name, value in old[key]["inputs"].items()
        if not is_link(value) and new[key]["inputs"].get(name) != value
    }


def set_values(workflow: Json, changes: dict[tuple[str, str], tuple[Any, Any]], info: Json) -> None:
    """A value may be kept on its node, on a subgraph around it, or on a primitive node.

    So this tries each widget that holds it, and keeps those that change only what is wanted.
    """
    for old, new in dict.fromkeys(changes.values()):
        for values in (node.get("widgets_values") or [] for node in nodes_of(workflow)):
            for slot in list(values) if isinstance(values, dict) else range(len(values)):
                if values[slot] == old and type(values[slot]) is type(old):
                    before, values[slot] = converted(workflow, info, False), new
                    effect = changed_values(before, converted(workflow, info, False))
                    if not effect or any(changes.get(key) != effect[key] for key in effect):
                        values[slot] = old


class Editor:
    """It changes the workflow in place. A key is an id in the prompt, such as "12:3"."""

    def __init__(self, workflow: Json, object_info: Json) -> None:
        self._workflow, self._info = workflow, object_info
        self._subgraphs = {graph.get("id"): graph for graph in graphs_of(workflow)}

    def graph_of(self, key: str) -> Json:
        holder = key.rpartition(":")[0]
        return self._subgraphs[self.node(holder)["type"]] if holder else self._workflow

    def node(self, key: str) -> Json:
        return _with_id(self.graph_of(key), key.rpartition(":")[2])

    def origin(self, key: str, name: str) -> tuple[Any, int] | None:
        """Returns where an input's link begins in its own graph."""
        node, slot, graph = self.node(key), self.slot(key, name), self.graph_of(key)
        wanted, sent = node["inputs"][slot].get("link"), broadcast_links(graph)
        links = (link_ends(link) for link in graph["links"] if link)
        origins = ((ends[1], ends[2]) for ends in links if ends[0] == wanted)
        return next(origins, sent.get((str(node["id"]), slot)))

    def slot(self, key: str, name: str) -> int:
        return [socket["name"] for socket in self.node(key)["inputs"]].index(name)

    def add(self, beside: str, kind: str, values: Json) -> str:
        """Adds a node with its defaults and `values`, and returns its key."""
        schema, neighbour = self._info[kind], self.node(beside)
        declared = {**schema["input"]["required"], **schema["input"].get("optional", {})}
        widgets = {
            name: spec[1]["default"] for name, spec in declared.items() if "default" in spec[1]
        }
        position = neighbour["pos"]
        left, top = position.values() if isinstance(position, dict) else position
        node = {
            "id": self._new_id(
                "last_node_id", "lastNodeId", (n["id"] for n in nodes_of(self._workflow))
            ),
            "type": kind,
            "pos": [left, top - 60],
            "size": [460, 480],
            "flags": {"collapsed": True},  # It then covers no other node.
            "order": neighbour.get("order", 0),
            "mode": 0,
            "inputs": [
                {"name": name, "type": spec[0], "link": None}
                for name, spec in declared.items()
                if name not in widgets
            ],
            "outputs": [{"name": each, "type": each, "links": []} for each in schema["output"]],
            "properties": {"Node name for S&R": kind},
            "widgets_values": [values.get(name, default) for name, default in widgets.items()],
        }
        self.graph_of(beside)["nodes"].append(node)
        return f"{scope_of(beside)}{node['id']}"

    def put_before(self, key: str, name: str, new: str) -> None:
        """Leads the MODEL of this input through the `new` node."""
        if (origin := self.origin(key, name)) and not self.origin(new, "model"):
            self.feed(origin, new, 0, "MODEL")
        self.feed((self.node(new)["id"], 0), key, self.slot(key, name), "MODEL")

    def feed(self, origin: tuple[Any, int], key: str, slot: int, kind: str) -> None:
        """Connects an input to an output of the same graph, in the place of any link it had."""
        graph, node = self.graph_of(key), self.node(key)
        for link in graph["links"]:
            if link and (ends := link_ends(link))[0] == node["inputs"][slot].get("link"):
                graph["links"].remove(link)
                listed = _links_from(graph, *ends[1:3])
                listed[:] = [each for each in listed if each != ends[0]]
        node["inputs"][slot]["link"] = self._link(graph, *origin, node["id"], slot, kind)

    def wire(self, source: str, output: int, target: str, slot: int, kind: str) -> None:
        """Connects two nodes of any subgraphs, unless the input has a link already."""
        outer, inner = source.rpartition(":")[0], target.rpartition(":")[0]
        origin = (self.node(source)["id"], output)
        if outer and not f"{inner}:".startswith(f"{outer}:"):
            graph = self.graph_of(source)
            ends = (link_ends(link) for link in graph["links"])
            index = next((e[4] for e in ends if e[1:4] == (*origin, OUTPUTS)), None)
            if index is None:
                index = self._new_edge_slot(graph, "outputs", kind)
                graph["outputs"][index]["linkIds"] = [
                    self._link(graph, *origin, OUTPUTS, index, kind)
                ]
            self.wire(outer, index, target, slot, kind)
        elif inner != outer:
            graph, name = self.graph_of(target), self.node(target)["inputs"][slot]["name"]
            if (found := self.origin(target, name)) is None:  # Else another instance was first.
                self.feed(
                    found := (INPUTS, self._new_edge_slot(graph, "inputs", kind)),
                    target,
                    slot,
                    kind,
                )
            if found[0] == INPUTS:
                self.wire(
                    source, output, inner, self.slot(inner, graph["inputs"][found[1]]["name"]), kind
                )
        elif self.node(target)["inputs"][slot].get("link") is None:
            self.feed(origin, target, slot, kind)

    def _new_edge_slot(self, graph: Json, side: str, kind: str) -> int:
        slots = graph.setdefault(side, [])
        name = f"{kind.lower()}_{len(slots)}"
        slots.append({"id": str(uuid.uuid4()), "name": name, "type": kind, "linkIds": []})
        empty: Json = {"link": None} if side == "inputs" else {"links": []}
        for holder in (node for node in nodes_of(self._workflow) if node["type"] == graph["id"]):
            holder.setdefault(side, []).append({"name": name, "type": kind, **empty})
        return len(slots) - 1

    def _link(self, graph: Json, *ends: Any) -> int:
        graphs = graphs_of(self._workflow)
        used = (link_ends(link)[0] for each in graphs for link in each["links"] if link)
        link = [self._new_id("last_link_id", "lastLinkId", used), *ends]
        graph["links"].append(as_link_of(graph, self._workflow, link))
        _links_from(graph, *ends[:2]).append(link[0])
        return int(link[0])

    def _new_id(self, counter: str, in_state: str, used: Iterator[object]) -> int:
        """The front end counts ids over all graphs together."""
        numbers = (each for each in used if isinstance(each, int))
        new = self._workflow[counter] = max(self._workflow.get(counter, 0), *numbers, 0) + 1
        for graph in graphs_of(self._workflow):
            graph.get("state", {})[in_state] = new
        return int(new)


def scope_of(key: str) -> str:
    """Returns what the ids in this node's graph begin with, such as "12:" for "12:3"."""
    return "".join(key.rpartition(":")[:2])


def _with_id(graph: Json, node_id: object) -> Json:
    return next(node for node in graph["nodes"] if str(node["id"]) == str(node_id))


def _links_from(graph: Json, origin: Any, slot: int) -> list[int]:
    if origin == INPUTS:
        return graph["inputs"][slot]["linkIds"]
    socket = _with_id(graph, origin)["outputs"][slot]
    socket["links"] = socket.get("links") or []
    return socket["links"]
