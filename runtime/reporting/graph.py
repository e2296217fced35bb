"""The graph that ComfyUI is running, and which of its nodes a result belongs to.

ComfyUI gives a node the kept output of any earlier node with equal inputs, in any workflow. So
what a node makes cannot hold its id. It holds its signature, and the id is looked up on use.
"""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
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
        return self.prompt.get_node(node_id) if self.prompt.has_node(node_id) else {"inputs": {}}

    def upstream(self, node_id: str, through_results: bool = True) -> Iterator[str]:
        """Yields the id of every node that leads to this one, the nearest first."""
        seen, pending = {node_id}, deque([node_id])
        while pending:
            for link in filter(is_link, self.node(pending.popleft())["inputs"].values()):
                if link[0] not in seen and (through_results or not self._is_result(link)):
                    seen.add(link[0])
                    pending.append(link[0])
                    yield link[0]

    def of_class(self, class_type: str) -> list[str]:
        ids = sorted(self.prompt.all_node_ids())
        return [key for key in ids if self.node(key).get("class_type") == class_type]

    def lineage(self, node_id: str | None) -> set[str | None]:
        """Returns a node's id, and the ids of the nodes that it was expanded from."""
        parent = self.prompt.get_parent_node_id(node_id)
        return {node_id} if parent is None else {node_id} | self.lineage(parent)

    def signatures(
        self, without: Collection[str] = (), fingerprint: Callable[[Options], object] | None = None
    ) -> Callable[[str], str]:
        """Gives a node's signature: a hash of its class and inputs, and of all that leads to it.

        MODEL nodes of the classes `without` count as bypassed, up to the nearest earlier sampler.
        """
        known: dict[tuple[str, bool], str] = {}

        def signature(node_id: str, bypasses: bool = True) -> str:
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
            source = signature(value[0], bypasses and bool(without) and not self._is_result(value))
            is_bypassed = bypasses and self.node(value[0]).get("class_type") in without
            return source if is_bypassed else f"{source}:{value[1]}"

        return signature

    def _is_result(self, link: list[Any]) -> bool:
        from nodes import NODE_CLASS_MAPPINGS  # ComfyUI's

        node_class = NODE_CLASS_MAPPINGS.get(self.node(link[0]).get("class_type"))
        types = getattr(node_class, "RETURN_TYPES", ())
        return link[1] < len(types) and str(types[link[1]]) in RESULT_TYPES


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
        nearest_first = [user, *graph.upstream(user, through_results=False), *graph.upstream(user)]
        alike = [
            key for key in nearest_first if graph.node(key).get("class_type") == self.class_type
        ]
        found = next((key for key in alike if signature(key) == self.signature), None)
        return found or next(iter(alike), None)
