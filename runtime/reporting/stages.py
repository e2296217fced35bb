"""The stages of a queue, and which one a node belongs to. The page and the harness share them."""

from collections.abc import Mapping
from typing import Any

STAGES = ("loading", "text_encoding", "denoising", "decoding", "saving", "other")
LOADED = {"MODEL", "CLIP", "VAE", "CLIP_VISION", "CONTROL_NET", "STYLE_MODEL", "UPSCALE_MODEL"}
MEDIA = {"IMAGE", "VIDEO", "AUDIO"}


def stage_of(schema: Mapping[str, Any]) -> str:
    """Finds a node's stage from the types that it takes and gives, so that any pack's nodes fit."""
    declared = schema.get("input", {})
    specs = [*declared.get("required", {}).values(), *declared.get("optional", {}).values()]
    takes, gives = {str(spec[0]) for spec in specs}, set(map(str, schema.get("output", ())))
    if takes & {"MODEL", "GUIDER"} and "LATENT" in takes & gives:
        return "denoising"
    if "CLIP" in takes and "CONDITIONING" in gives:
        return "text_encoding"
    if "LATENT" in takes and gives & MEDIA:
        return "decoding"
    if schema.get("output_node") and takes & MEDIA:
        return "saving"
    return "loading" if gives & LOADED else "other"
