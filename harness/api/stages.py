"""Splits a run's time into stages, from the server's `executing` events."""

from itertools import pairwise
from typing import Any

from .client import Event, Prompt

STAGES = {
    "loading": "Loading",
    "text_encoding": "Text encoding",
    "denoising": "Denoising",
    "decoding": "Decoding",
    "other": "Other",
}
LOADED = {"MODEL", "CLIP", "VAE", "CLIP_VISION", "CONTROL_NET", "STYLE_MODEL", "UPSCALE_MODEL"}


def stage_of(schema: dict[str, Any]) -> str:
    """Finds a node's stage from the types that it takes and gives, so that any pack's nodes fit."""
    declared = schema.get("input", {})
    specs = [*declared.get("required", {}).values(), *declared.get("optional", {}).values()]
    takes, gives = {str(spec[0]) for spec in specs}, set(map(str, schema.get("output", ())))
    if takes & {"MODEL", "GUIDER"} and "LATENT" in takes & gives:
        return "denoising"
    if "CLIP" in takes and "CONDITIONING" in gives:
        return "text_encoding"
    if "LATENT" in takes and gives & {"IMAGE", "VIDEO", "AUDIO"}:
        return "decoding"
    return "loading" if gives & LOADED else "other"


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
        times[stage] += (following.seconds - event.seconds) * 1000
    return {name: round(ms, 3) for name, ms in times.items()}
