"""The graph that ComfyUI is running, and which of its nodes a result belongs to.

ComfyUI gives a node the kept output of any earlier node with equal inputs, in any workflow. So
what a node makes cannot hold its id. It holds its signature, and the id is looked up on use.
"""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

from comfy_execution.graph import DynamicPrompt
from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state

from ..options import Options
from . import journal

# What a sampler made, or what was made from that. Beyond such a link lies another sampler's model.
RESULT_TYPES = ("LATENT", "IMAGE", "MASK", "VIDEO", "AUDIO", "CONDITIONING")


class Graph:
    def __init__(self, prompt: DynamicPrompt) -> None:
        self.prompt = prompt

    @classmethod
    def running(cls) -> "Graph | None":
        """Returns the graph that is running, or None where ComfyUI is used as a library."""
        state = get_progress_state()
        return cls(state.dynprompt) if state.prompt_id == journal.executing_prompt() else None

    def node(self, node_id: str) -> Options:
        """Returns the node as it was queued. A loop cuts the links of its End Loop as it starts."""
        if not self.prompt.has_node(node_id):
            return {"inputs": {}}
        return self.prompt.get_original_prompt().get(node_id) or self.prompt.get_node(node_id)

    def upstream(self, node_id: str, not_through: Collection[str] = ()) -> Iterator[str]:
        """Yields every node that leads to this one, the nearest first, by links of other types."""
        seen, pending = {node_id}, deque([node_id])
        while pending:
            for link in self._links(pending.popleft()):
                if link[0] not in seen and not (not_through and self._type(link) in not_through):
                    seen.add(link[0])
                    pending.append(link[0])
                    yield link[0]

    def count_links(self, node_id: str, kind: str) -> int:
        return sum(self._type(link) == kind for link in self._links(node_id))

    def of_class(self, class_type: str) -> list[str]:
        ids = sorted(self.prompt.all_node_ids())
        return [key for key in ids if self.node(key).get("class_type") == class_type]

    def lineage(self, node_id: str | None) -> set[str | None]:
        """Returns a node's id, that of the node that it copies, and those that expanded into it."""
        found = {node_id, self.prompt.get_display_node_id(node_id)}
        while (node_id := self.prompt.get_parent_node_id(node_id)) is not None:
            found.add(node_id)
        return found

    def signatures(
        self, without: Collection[str] = (), fingerprint: Callable[[Options], object] | None = None
    ) -> Callable[[str], str]:
        """Gives a node's signature: a hash of its class and inputs, and of all that leads to it.

        MODEL nodes of the classes `without` count as bypassed, up to the nearest earlier sampler.
        """
        known: dict[tuple[str, bool], str] = {}

        def signature(node_id: str, bypasses: bool) -> str:
            node = self.node(node_id)
            if bypasses and node.get("class_type") in without:
                return of_value(node["inputs"].get("model"), bypasses)
            if (node_id, bypasses) not in known:
                inputs = {name: of_value(v, bypasses) for name, v in node["inputs"].items()}
                parts = [node.get("class_type"), inputs, fingerprint and fingerprint(node)]
                text = json.dumps(parts, sort_keys=True, default=repr)
                known[node_id, bypasses] = hashlib.sha256(text.encode()).hexdigest()
            return known[node_id, bypasses]

        def of_value(value: Any, bypasses: bool) -> str:
            if not is_link(value):
                return repr(value)
            is_on = bypasses and bool(without) and self._type(value) not in RESULT_TYPES
            source = signature(value[0], is_on)
            is_bypassed = bypasses and self.node(value[0]).get("class_type") in without
            return source if is_bypassed else f"{source}:{value[1]}"

        def sources_first(node_id: str) -> str:
            """In this order no call recurses far, however many passes a loop has chained."""
            ids = (node_id, *self.upstream(node_id))
            sources = {key: [link[0] for link in self._links(key)] for key in ids}
            for key in TopologicalSorter(sources).static_order():
                signature(key, False)
                signature(key, bool(without))
            return signature(node_id, bool(without))

        return sources_first

    def _links(self, node_id: str) -> Iterator[list[Any]]:
        return filter(is_link, self.node(node_id)["inputs"].values())

    def _type(self, link: list[Any]) -> str | None:
        from nodes import NODE_CLASS_MAPPINGS  # ComfyUI's

        node_class = NODE_CLASS_MAPPINGS.get(self.node(link[0]).get("class_type"))
        types = getattr(node_class, "RETURN_TYPES", ())
        return str(types[link[1]]) if link[1] < len(types) else None


def schema_of(class_type: str) -> Options:
    """Returns a node class's inputs and outputs, as /object_info has them."""
    from nodes import NODE_CLASS_MAPPINGS  # ComfyUI's

    if (node := NODE_CLASS_MAPPINGS.get(class_type)) is None:
        return {"output": ()}
    schema = {"input": node.INPUT_TYPES(), "output": node.RETURN_TYPES}
    return schema | {"output_node": getattr(node, "OUTPUT_NODE", False)}


def display_id(node_id: str | None) -> str | None:
    """Returns the id under which the page shows a node. A loop's copy has that of its original."""
    graph = Graph.running()
    return graph.prompt.get_display_node_id(node_id) if graph else node_id


@dataclass(frozen=True)
class NodeOrigin:
    """The node that made something, in a form that holds in any later graph."""

    class_type: str | None = None
    signature: str | None = None

    @classmethod
    def of_executing_node(cls) -> "NodeOrigin":
        graph, node_id = Graph.running(), journal.executing_node()
        if graph is None or node_id is None:
            return cls()
        return cls(graph.node(node_id).get("class_type"), graph.signatures()(node_id))

    def node_id(self) -> str | None:
        """Returns the id of the matching node that is nearest to the one now executing."""
        graph, user = Graph.running(), journal.executing_node()
        if graph is None or user is None or self.class_type is None:
            return None
        signature = graph.signatures()
        nearest_first = [user, *graph.upstream(user, RESULT_TYPES), *graph.upstream(user)]
        alike = [
            key for key in nearest_first if graph.node(key).get("class_type") == self.class_type
        ]
        found = next((key for key in alike if signature(key) == self.signature), None)
        return found or next(iter(alike), None)
