"""The text in Speed Up's `plan` input, and how it gets into saved pictures and /history.

A plan is "pinned:" or "carried:", and then a `slipstream.plan` as compressed JSON in Base64. A
carried plan is used where it fits. A pinned one must fit.
"""

import base64
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ...options import Options
from ...reporting.events import running_extra_data
from ...reporting.formats import NEWEST, PLAN, FromNewerVersion, PlanStage, StoredPlan, read_typed
from ...reporting.graph import Graph

NODE, PINNED, CARRIED = "SlipstreamSpeedUp", "pinned:", "carried:"
MOST_BYTES, MOST_STAGES = 4_000_000, 8


def stages_in(text: str) -> tuple[PlanStage, ...]:
    """Raises a ValueError that says what is wrong with the text, which may be anyone's."""
    if not (text := "".join(text.split())):
        return ()
    try:
        if not text.startswith((PINNED, CARRIED)):
            raise ValueError(f"it starts with neither {PINNED!r} nor {CARRIED!r}")
        packed, unpacker = base64.b64decode(text.partition(":")[2]), zlib.decompressobj()
        content = unpacker.decompress(packed, MOST_BYTES)
        if not unpacker.eof:
            raise ValueError("it is cut short, or too large")
        return read_typed(content, PLAN, StoredPlan).stages
    except (ValueError, zlib.error) as error:
        remedy = "" if isinstance(error, FromNewerVersion) else " Empty it."
        raise ValueError(f"Speed Up cannot read its plan input ({error}).{remedy}") from error


def _packed(stages: list[PlanStage]) -> str:
    plan = StoredPlan(format=PLAN, version=NEWEST[PLAN], stages=tuple(stages[-MOST_STAGES:]))
    return base64.b64encode(zlib.compress(plan.model_dump_json().encode(), 9)).decode()


@dataclass
class SavedNode:
    """A Speed Up in the workflow that a queued prompt will save, and what has run on it so far."""

    node: Options = field(default_factory=dict)
    stages: list[PlanStage] = field(default_factory=list)


class QueuedNode(dict[str, Any]):
    """A prompt's Speed Up. ComfyUI shows a sampler the prompt, but not the workflow beside it."""

    saved: SavedNode


def note_queued(request: Options) -> Options:
    """ComfyUI calls this with each request to /prompt."""
    shared: dict[int, SavedNode] = {}  # The instances of a subgraph have one node in the workflow.
    for key, node in request.get("prompt", {}).items():
        if node.get("class_type") == NODE:
            request["prompt"][key] = queued = QueuedNode(node)
            found = _in_workflow(request, key) or {}
            queued.saved = shared.setdefault(id(found or queued), SavedNode(found))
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
        return node if node["type"] == NODE else None
    return None


def publish(
    node_id: str | None, stage: PlanStage, earlier: tuple[PlanStage, ...], is_pinned: bool
) -> str:
    """Puts the plan where a node that saves a picture will find it, and returns it as a pin."""
    graph = Graph.running()
    queued = graph.node(graph.prompt.get_display_node_id(node_id)) if graph and node_id else None
    if not isinstance(queued, QueuedNode):
        return PINNED + _packed([stage])
    new = queued.saved.stages
    new += [] if stage in new else [stage]
    kept = (each for each in earlier if _span(each) not in map(_span, new))
    packed = _packed([*kept, *new])
    if not is_pinned:
        queued["inputs"]["plan"] = CARRIED + packed
        if isinstance(widgets := queued.saved.node.get("widgets_values"), list) and widgets:
            widgets[1:2] = [CARRIED + packed]
    return PINNED + packed


def _span(stage: PlanStage) -> tuple[float, float]:
    """Tells a chain's samplers apart, by the t at which each starts and ends."""
    return round(stage.lesson.conditions.times[0], 2), round(stage.lesson.conditions.end_time, 2)


def add_to_history(report: Options) -> None:
    """A node's own entry in /history is made before sampling, so this goes beside the prompt."""
    if (extra := running_extra_data()) is not None:
        extra["slipstream_speed_up"] = [*extra.get("slipstream_speed_up", ()), report]
