"""Other packs' cache nodes, and which of ours takes the place of each, with what settings."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Inputs = dict[str, Any]  # a value may be a link
TEACACHE, CACHE_DIT = "SlipstreamTeaCache", "SlipstreamCacheDiT"
DEVICES = {"main_device": "default", "offload_device": "cpu"}
WAN_POLYNOMIALS = {
    **dict.fromkeys(("1.3B", "t2v_1.3B"), "wan2.1_t2v_1.3B"),
    **dict.fromkeys(("14B", "t2v_14B"), "wan2.1_t2v_14B"),
    **dict.fromkeys(("i2v_480", "i2v_14B_480P"), "wan2.1_i2v_480p_14B"),
    **dict.fromkeys(("i2v_720", "i2v_14B_720P"), "wan2.1_i2v_720p_14B"),
}
PROBE = 0.0123
NEAREST = "It is the nearest match, not the same algorithm"


@dataclass(frozen=True)
class OldNode:
    new_id: str
    widgets: tuple[str, ...]  # in the order of its longest layout
    translate: Callable[[Inputs], Inputs]
    # Our name for each widget that means the same and never moved, so that a link to it is kept.
    same: dict[str, str] = field(default_factory=dict)
    note: str = ""
    converted: tuple[str, ...] = ()  # `translate` carries these widgets over.

    def inputs(self, old: Inputs) -> Inputs:
        kept = {"model": "model", **self.same}
        return self.translate(old) | {new: old[name] for name, new in kept.items() if name in old}

    def changes(self, old: Inputs) -> str:
        """Says what our node does otherwise, or returns nothing if it does the same."""
        new, carried = list(self.inputs(old).values()), (*self.same, *self.converted)
        lost = [
            f"the link to {name}" if isinstance(value, list) else f"{name} {value}"
            for name, value in old.items()
            if (value not in new if isinstance(value, list) else name not in carried)
        ]
        # A number that `translate` would change cannot be changed while it comes through a link.
        lost += (
            f"the scale of {name}, which comes through a link"
            for name, value in old.items()
            if name != "model" and isinstance(value, list) and value in new
            if PROBE not in self.inputs(old | {name: PROBE}).values()
        )
        not_kept = f"Not kept: {', '.join(lost)}" if lost else ""
        return ". ".join(filter(None, (self.note, not_kept)))


def _teacache(**settings: Any) -> Inputs:
    window = {"start_percent": 0.0, "end_percent": 1.0}
    others = {"cache_device": "default", "max_consecutive_skips": -1}
    return {"model_type": "auto", "rel_l1_thresh": 0.25, **window, **others, **settings}


def _cache_dit(**settings: Any) -> Inputs:
    first_block = {"Fn": 1, "Bn": 0, "warmup": 0, "rdt": 0.0, "calibrator": "none"}
    return {**first_block, "max_continuous_cached_steps": -1, **settings}


def _from_teacache(old: Inputs) -> Inputs:
    """Before May 2025, TeaCache's third widget was a limit of 1 to 3 skips, and not the start."""
    start, limit = old.get("start_percent", 0.0), old.get("max_skip_steps", -1)
    if start in (2, 3) or (start == 1 and "end_percent" not in old):  # Since then, 1 means off.
        start, limit = 0.0, int(start)
    return _teacache(model_type="flux", start_percent=start, max_consecutive_skips=limit)


def _from_first_teacache(old: Inputs) -> Inputs:
    """Only some versions of the first TeaCache nodes have a switch as their first widget."""
    switch, kind, threshold = map(old.get, ("enable_teacache", "model_type", "rel_l1_thresh"))
    if isinstance(switch, str):
        switch, kind, threshold = True, switch, kind
    return _teacache(model_type=kind, rel_l1_thresh=0.0 if switch is False else threshold)


def _from_magcache(old: Inputs) -> Inputs:
    """Its threshold is on another scale than ours. A link is kept, since it may say "off"."""
    threshold = old.get("magcache_thresh")
    is_kept = threshold == 0 or isinstance(threshold, list)
    return _teacache(rel_l1_thresh=threshold if is_kept else 0.25)


def _from_wan_teacache(old: Inputs, name: str) -> Inputs:
    polynomial = WAN_POLYNOMIALS.get(str(old.get(name)), "auto")
    device = DEVICES.get(str(old.get("cache_device")), "default")
    return _teacache(model_type=polynomial, cache_device=device)


def _from_kjnodes(old: Inputs) -> Inputs:
    threshold = old.get("rel_l1_thresh", 0.275)
    if old.get("coefficients") == "disabled" and isinstance(threshold, float):
        threshold = round(10 * threshold, 4)  # the ratio that its tooltip gives
    return _from_wan_teacache(old, "coefficients") | {"rel_l1_thresh": threshold}


def _from_cachedit(old: Inputs) -> Inputs:
    """ComfyUI-CacheDiT skips at a fixed interval, and reads a warm-up of 0 as its preset's."""
    rdt = 0.0 if old.get("enable") is False else 0.24
    return _cache_dit(rdt=rdt, warmup=old.get("warmup_steps") or 4, max_continuous_cached_steps=3)


def _same(*names: str, **renamed: str) -> dict[str, str]:
    return {name: name for name in names} | renamed


_FIRST_WIDGETS = ("enable_teacache", "model_type", "rel_l1_thresh")
_FIRST_TEACACHE = OldNode(
    TEACACHE,
    (*_FIRST_WIDGETS, "steps"),
    _from_first_teacache,
    converted=(*_FIRST_WIDGETS, "steps"),  # Ours reads the steps from the sampler.
)
_OVERRIDER = OldNode("SlipstreamStepTiming", (), lambda _: {}, note="It is no longer needed")
_AT = {"start_at": "start_percent", "end_at": "end_percent"}

OLD_NODES = {
    # ComfyUI-TeaCache. Slipstream 0.1 saved the skip limit in a sixth place.
    "TeaCache": OldNode(
        TEACACHE,
        (
            *("model_type", "rel_l1_thresh", "start_percent", "end_percent", "cache_device"),
            "max_skip_steps",
        ),
        _from_teacache,
        _same("model_type", "rel_l1_thresh", "end_percent", "cache_device"),
        converted=("start_percent", "max_skip_steps"),
    ),
    "TeaCacheForImgGen": _FIRST_TEACACHE,
    "TeaCacheForVidGen": _FIRST_TEACACHE,
    "CompileModel": OldNode(
        "TorchCompileModel",
        ("mode", "backend", "fullgraph", "dynamic"),
        lambda _: {"backend": "inductor"},
        _same("backend"),
    ),
    # WaveSpeed
    "ApplyFBCacheOnModel": OldNode(
        CACHE_DIT,
        (
            "object_to_patch",
            "residual_diff_threshold",
            "start",
            "end",
            "max_consecutive_cache_hits",
        ),
        lambda _: _cache_dit(),
        _same(
            residual_diff_threshold="rdt",
            start="start_percent",
            end="end_percent",
            max_consecutive_cache_hits="max_continuous_cached_steps",
        ),
        converted=("object_to_patch",),
    ),
    "MagCache": OldNode(
        TEACACHE,
        (
            "model_type",
            "magcache_thresh",
            "retention_ratio",
            "magcache_K",
            "start_step",
            "end_step",
        ),
        _from_magcache,
        _same(retention_ratio="start_percent", magcache_K="max_consecutive_skips"),
        NEAREST,
    ),
    # KJNodes
    "WanVideoTeaCacheKJ": OldNode(
        TEACACHE,
        ("rel_l1_thresh", "start_percent", "end_percent", "cache_device", "coefficients"),
        _from_kjnodes,
        _same("start_percent", "end_percent"),
        converted=("rel_l1_thresh", "cache_device", "coefficients"),
    ),
    # ComfyUI-CacheDiT
    **{
        name: OldNode(
            CACHE_DIT,
            ("enable", *widgets, "print_summary"),
            _from_cachedit,
            note=NEAREST,
            converted=("enable", "warmup_steps", "print_summary"),
        )
        for name, widgets in {
            "CacheDiT_Model_Optimizer": ("model_type", "warmup_steps", "skip_interval"),
            "CacheDiT_LTX2_Optimizer": ("warmup_steps", "skip_interval", "noise_scale"),
            "WanCacheOptimizer": ("warmup_steps", "skip_interval"),
        }.items()
    },
    # Patches_ll
    **{
        f"ApplyTeaCachePatch{suffix}": OldNode(
            TEACACHE,
            ("rel_l1_thresh", *window, "cache_device", "wan_coefficients"),
            lambda old: _from_wan_teacache(old, "wan_coefficients"),
            _same("rel_l1_thresh", **window),
            converted=("cache_device", "wan_coefficients"),
        )
        for suffix, window in (("", {}), ("Advanced", _AT))
    },
    **{
        f"ApplyFirstBlockCachePatch{suffix}": OldNode(
            CACHE_DIT,
            ("residual_diff_threshold", *window),
            lambda _: _cache_dit(),
            _same(residual_diff_threshold="rdt", **window),
        )
        for suffix, window in (("", {}), ("Advanced", _AT))
    },
    **{f"{kind}ForwardOverrider": _OVERRIDER for kind in ("Flux", "Video", "Dit")},
}
