"""Puts one plan for the whole queue into its saved pictures and /history.

ComfyUI has made its cache keys before any node starts, so what is written into the running prompt
changes neither this queue nor the next.
"""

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

from ....cache_backends.learning.learned import PlanPart
from ...options import Options
from ...reporting import journal
from ...reporting.events import prompt_server, running_extra_data
from ...reporting.graph import Graph
from . import plans

NAME, HISTORY = "slipstream_plans", "slipstream_speed_up"


class Published(str):
    """A plan that was written over the `given` one. To a node and a signature it is still that."""

    given = ""

    def __repr__(self) -> str:
        return repr(self.given)


class QueuedNode(dict[str, Any]):
    """A prompt's Speed Up. ComfyUI shows a sampler the prompt, but not the workflow beside it."""

    saved: Options  # It is the same node in the workflow that pictures will hold.


@dataclass
class _Sampled:
    prompt: str | None = None
    parts: list[PlanPart] = field(default_factory=list)  # A detailer samples several times.


@lru_cache(256)
def _sampled_by(signature: str) -> _Sampled:
    """Keeps how a sampler last ran, for the queues in which ComfyUI reuses its result."""
    return _Sampled()


def note_queued(request: Options) -> Options:
    """ComfyUI calls this with each request to /prompt."""
    for key, node in request.get("prompt", {}).items():
        if node.get("class_type") == plans.NODE:
            request["prompt"][key] = queued = QueuedNode(node)
            queued.saved = _in_workflow(request, key) or {}
    return request


def _in_workflow(request: Options, key: str) -> Options | None:
    """Finds the node that an id such as "12:3" names. A caller of the API may send no workflow."""
    with suppress(LookupError, TypeError, AttributeError, StopIteration):
        graph = workflow = request["extra_data"]["extra_pnginfo"]["workflow"]
        subgraphs = {
            each["id"]: each for each in workflow.get("definitions", {}).get("subgraphs", ())
        }
        for part in key.split(":"):
            node = next(each for each in graph["nodes"] if str(each["id"]) == part)
            graph = subgraphs.get(node["type"])
        return node if node["type"] == plans.NODE else None
    return None


def carry_cached_stages() -> None:
    """Sees to it that a picture gets its plan even if no sampler runs in this queue."""
    if prompt_server() and NAME not in get_progress_state().handlers:
        add_progress_handler(_AtFirstNode(NAME))


class _AtFirstNode(ProgressHandler):
    def start_handler(self, node_id: str, state: NodeProgressState, prompt_id: str) -> None:
        self.disable()
        try:
            _write(Graph(get_progress_state().dynprompt), ())
        except Exception:  # It would end ComfyUI's thread.
            journal.logger.warning("Slipstream could not save Speed Up's plan.", exc_info=True)


def publish(report: Any, node: str | None, parts: tuple[PlanPart, ...]) -> None:
    """Adds a run's parts to the queue's plan, and gives that to all of the queue's reports."""
    graph, sampler, prompt = Graph.running(), journal.executing_node(), journal.executing_prompt()
    reports = [report]
    if graph and sampler:
        sampled = _sampled_by(graph.signatures()(graph.prompt.get_display_node_id(sampler)))
        sampled.parts = [*sampled.parts * (sampled.prompt == prompt), *parts]
        sampled.prompt = prompt
        earlier: list[Any] = [run["cache"] for run in journal.runs_of(prompt)]
        reports += (each for each in earlier if each and "plan" in each)
    if (extra := running_extra_data()) is not None:
        # A node's own entry in /history is made before sampling, so this goes beside the prompt.
        extra[HISTORY] = [
            *extra.get(HISTORY, ()),
            {"node": node, "sampler_node": sampler, **report},
        ]
        reports += extra[HISTORY]
    text = _write(graph, parts) if graph else plans.packed(plans.joined(parts)) if parts else ""
    for each in reports if text else ():
        each.update(plan=plans.PINNED + text, carried_plan=plans.CARRIED + text)


def _write(graph: Graph, latest: tuple[PlanPart, ...]) -> str:
    signature, nodes = graph.signatures(), graph.prompt.get_original_prompt()
    samplers = (
        key for key in nodes if {"model", "guider", "basic_pipe"} & nodes[key]["inputs"].keys()
    )
    parts = plans.joined(
        [*(p for key in samplers for p in _sampled_by(signature(key)).parts), *latest]
    )
    if not parts:
        return ""
    text = plans.packed(parts)
    for node in nodes.values():
        given = node["inputs"].get("plan", "")
        is_ours = isinstance(node, QueuedNode) and isinstance(given, str)  # Else it is a link.
        if is_ours and not given.lstrip().startswith(plans.PINNED):
            node["inputs"]["plan"] = published = Published(plans.CARRIED + text)
            published.given = getattr(given, "given", given)
            if isinstance(widgets := node.saved.get("widgets_values"), list) and widgets:
                widgets[1:2] = [str(published)]
            if isinstance(named := node.saved.get("widgets_values_named"), dict):
                named["plan"] = str(published)
    return text
