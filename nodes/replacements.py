"""Runs workflows that hold ComfyUI-TeaCache's or WaveSpeed's cache node, where that is missing."""

from typing import Any

from comfy_api.latest import ComfyAPI, io

from .runtime.events import prompt_server

# Each old node's widgets in order, with our input and the value that a missing widget means.
TEACACHE = {
    "model_type": ("model_type", "flux"),
    "rel_l1_thresh": ("rel_l1_thresh", 0.4),
    "start_percent": ("start_percent", 0.0),
    "end_percent": ("end_percent", 1.0),
    "cache_device": ("cache_device", "default"),
    # The third widget before May 2025. web/old_workflows.js moves it here.
    "max_skip_steps": ("max_consecutive_skips", -1),
}
FIRST_BLOCK_CACHE = {
    "object_to_patch": (None, "diffusion_model"),  # the only value that FLUX and Wan allow
    "residual_diff_threshold": ("rdt", 0.0),
    "start": ("start_percent", 0.0),
    "end": ("end_percent", 1.0),
    "max_consecutive_cache_hits": ("max_continuous_cached_steps", -1),
}
REPLACED: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "TeaCache": ("SlipstreamTeaCache", TEACACHE, {}),
    "ApplyFBCacheOnModel": (
        "SlipstreamCacheDiT",
        FIRST_BLOCK_CACHE,
        {"Fn": 1, "Bn": 0, "warmup": 0, "calibrator": "none"},
    ),
}


async def register_replacements() -> None:
    server = prompt_server()
    if server is None:
        return
    server.add_on_prompt_handler(_complete_old_nodes)
    for old_id, (new_id, widgets, fixed) in REPLACED.items():
        carried = {old: target for old, target in widgets.items() if target[0]}
        values = {**fixed, **dict(carried.values())}
        names = {"model": "model", **{old: new for old, (new, _) in carried.items()}}
        mapping = [{"new_id": new, "set_value": value} for new, value in values.items()]
        mapping += [{"new_id": new, "old_id": old} for old, new in names.items()]
        outputs = [{"new_idx": 0, "old_idx": 0}]
        replacement = io.NodeReplace(new_id, old_id, list(widgets), mapping, outputs)
        await ComfyAPI().node_replacement.register(replacement)


def _complete_old_nodes(request: dict[str, Any]) -> dict[str, Any]:
    """ComfyUI answers 500 if a node that it replaces lacks `_meta` or a mapped input."""
    from nodes import NODE_CLASS_MAPPINGS  # ComfyUI's

    for node in request.get("prompt", {}).values():
        old_id = node.get("class_type")
        if old_id not in REPLACED or old_id in NODE_CLASS_MAPPINGS:
            continue
        inputs = node.setdefault("inputs", {})
        if old_id == "TeaCache" and "start_percent" in inputs and "end_percent" not in inputs:
            # Converted by position from the old layout; no layout had a start without an end.
            inputs["max_skip_steps"] = inputs.pop("start_percent")
        node.setdefault("_meta", {})
        if "model" not in inputs:  # as our node, it gets ComfyUI's own message for that
            node["class_type"] = REPLACED[old_id][0]
        for name, (_, default) in REPLACED[old_id][1].items():
            inputs.setdefault(name, default)
    return request
