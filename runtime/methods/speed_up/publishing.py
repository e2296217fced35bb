"""Puts one plan for the whole queue into its saved pictures and /history.

It goes into each Speed Up's `_meta` in the prompt, and its properties in the workflow. No cache key
looks at either, so ComfyUI samples the same nodes as without it.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from comfy_execution.progress import (
    NodeProgressState,
    ProgressHandler,
    add_progress_handler,
    get_progress_state,
)

from ....cache_backends.deciding.learned import PlanPart
from ...options import CARRIED, PINNED, SAVED_PLAN, SPEED_UP_NODE, Options
from ...reporting import journal
from ...reporting.events import prompt_server, running_extra_data
from ...reporting.graph import Graph, display_id
from ..stores import plans

NAME, HISTORY, MOST_SAMPLERS = "slipstream_plans", "slipstream_speed_up", 256


class QueuedNode(dict[str, Any]):
    """A prompt's Speed Up. ComfyUI shows a sampler the prompt, but not the workflow beside it."""

    properties: Options  # They are the same node's, in the workflow that pictures will hold.
    saved_plan: object  # It came with the workflow or the prompt.


@dataclass
class Queue:
    carried_plan: str | None = None
    # For each sampler as the page shows it, these hold its last run's report.
    reports: dict[str | None, list[Any]] = field(default_factory=dict)
    unwritten: list[PlanPart] = field(default_factory=list)


@lru_cache(32)
def of_queue(prompt_id: str | None) -> Queue:
    return Queue()


# It keeps how each sampler last ran, by its class and signature, for when ComfyUI reuses a result.
_sampled: dict[tuple[str, str], tuple[str | None, list[PlanPart]]] = {}


def note_queued(request: Options) -> Options:
    """ComfyUI calls this with each request to /prompt."""
    for key, node in request.get("prompt", {}).items():
        if node.get("class_type") == SPEED_UP_NODE:
            request["prompt"][key] = queued = QueuedNode(node)
            queued.properties = _properties(request, key)
            meta = queued.setdefault("_meta", {})
            queued.saved_plan = meta.get(SAVED_PLAN) or queued.properties.get(SAVED_PLAN)
    return request


def _properties(request: Options, key: str) -> Options:
    """Finds the node that an id such as "12:3" names. A caller of the API may send no workflow."""
    with suppress(LookupError, TypeError, AttributeError, StopIteration):
        graph = workflow = request["extra_data"]["extra_pnginfo"]["workflow"]
        subgraphs = {
            each["id"]: each for each in workflow.get("definitions", {}).get("subgraphs", ())
        }
        for part in key.split(":"):
            node = next(each for each in graph["nodes"] if str(each["id"]) == part)
            graph = subgraphs.get(node["type"])
        if node["type"] == SPEED_UP_NODE and isinstance(node.setdefault("properties", {}), dict):
            return node["properties"]
    return {}


def saved_parts(node: str | None) -> tuple[PlanPart, ...]:
    """Returns what the node's workflow was saved with. Raises a ValueError if it is unreadable."""
    graph = Graph.running()
    text = getattr(graph.node(display_id(node) or ""), "saved_plan", None) if graph else None
    return plans.parts_in(text) if isinstance(text, str) else ()


def has_sampled() -> bool:
    """Tells whether the running node has sampled before in this queue, as a tiled upscale does."""
    sampler = display_id(journal.executing_node())
    return Graph.running() is not None and sampler in of_queue(journal.executing_prompt()).reports


def watch_the_queue() -> None:
    if prompt_server() and NAME not in get_progress_state().handlers:
        add_progress_handler(_Watcher(NAME))


class _Watcher(ProgressHandler):
    def start_handler(self, node_id: str, state: NodeProgressState, prompt_id: str) -> None:
        """A picture gets its plan even if no sampler runs in this queue."""
        if not hasattr(self, "_has_started"):
            self._has_started = True
            self._write(prompt_id)

    def finish_handler(self, node_id: str, state: NodeProgressState, prompt_id: str) -> None:
        if of_queue(prompt_id).unwritten:
            self._write(prompt_id)

    @staticmethod
    def _write(prompt_id: str) -> None:
        try:
            _write(Graph(get_progress_state().dynprompt), of_queue(prompt_id))
        except Exception:  # It would end ComfyUI's thread.
            journal.logger.warning("Slipstream could not save Speed Up's plan.", exc_info=True)


def publish(report: Any, node: str | None, parts: tuple[PlanPart, ...]) -> None:
    """Adds a run's parts to the queue's plan. Those of tiles wait until their node is done."""
    graph, sampler, prompt = Graph.running(), journal.executing_node(), journal.executing_prompt()
    if graph is None or sampler is None:
        if parts:
            _give_plan([report], plans.packed(plans.joined(parts)))
        return
    queue, shown, is_tile, reports = of_queue(prompt), display_id(sampler), has_sampled(), [report]
    if (extra := running_extra_data()) is not None:
        # A node's own entry in /history is made before sampling, so this goes beside the prompt.
        reports.append({"node": node, "sampler_node": sampler, **report})
        extra.setdefault(HISTORY, []).append(reports[-1])
    _give_plan(queue.reports.get(shown, []), None)
    queue.reports[shown] = reports
    key = graph.node(shown or sampler).get("class_type", ""), graph.signatures()(shown or sampler)
    made_by, earlier = _sampled.pop(key, (None, []))
    _sampled[key] = prompt, [*earlier, *parts] if made_by == prompt else list(parts)
    for oldest in list(_sampled)[:-MOST_SAMPLERS]:
        del _sampled[oldest]
    queue.unwritten += parts
    if not is_tile:
        _write(graph, queue)


def _write(graph: Graph, queue: Queue) -> None:
    nodes, latest = graph.prompt.get_original_prompt(), queue.unwritten
    queue.unwritten = []
    if not (parts := plans.joined([*_parts_of(nodes, graph.signatures()), *latest])):
        return
    text = plans.packed(parts)
    queue.carried_plan = CARRIED + text
    _give_plan([each for reports in queue.reports.values() for each in reports], text)
    for node in nodes.values():
        if isinstance(node, QueuedNode):
            node["_meta"][SAVED_PLAN] = node.properties[SAVED_PLAN] = queue.carried_plan


def _parts_of(nodes: Options, signature: Callable[[str], str]) -> list[PlanPart]:
    classes = {class_type for class_type, _ in _sampled}
    keys = [(n["class_type"], signature(k)) for k, n in nodes.items() if n["class_type"] in classes]
    return [part for key in keys if key in _sampled for part in _sampled[key][1]]


def _give_plan(reports: list[Any], text: str | None) -> None:
    for each in reports:
        each.update(plan=text and PINNED + text, carried_plan=text and CARRIED + text)
