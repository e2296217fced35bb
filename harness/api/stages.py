"""Splits a run's time into stages, from the server's `executing` events."""

from itertools import pairwise
from typing import Any

from ...runtime.reporting.stages import stage_of
from .client import Event, Prompt

STAGES = {  # In a run's file, saving has always been part of "other".
    "loading": "Loading",
    "text_encoding": "Text encoding",
    "denoising": "Denoising",
    "decoding": "Decoding",
    "other": "Other",
}


def stage_times(
    events: list[Event], prompt: Prompt, object_info: dict[str, Any]
) -> dict[str, float]:
    """Returns each stage's milliseconds. A node lasts until the next starts, so none is lost."""
    times = dict.fromkeys(STAGES, 0.0)
    stage = "other"
    for event, following in pairwise(events):
        if event.kind == "executing":
            node = prompt.get(event.data.get("display_node") or event.data["node"], {})
            stage = stage_of(object_info.get(node.get("class_type", ""), {}))
        times[stage if stage in STAGES else "other"] += (following.seconds - event.seconds) * 1000
    return {name: round(ms, 3) for name, ms in times.items()}
