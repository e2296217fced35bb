"""What the nodes' schemas share."""

import uuid

from comfy_api.latest import io

from ..runtime.options import ROLE
from ..runtime.parallel.device_lists import DEFAULT_TIMEOUT
from ..runtime.sampling.method import Method

CATEGORY = "slipstream"
# What people type into the node search.
SPEED_WORDS = ("speed", "accelerate", "optimize", "performance")
CACHE_WORDS = (*SPEED_WORDS, "cache", "wavespeed", "skip steps")
MEASURING_WORDS = ("benchmark", "speed", "measure", "performance")


def model_input(method: type[Method], tooltip: str) -> io.Model.Input:
    """Carries the method's role into /object_info, where the harness and the page read it."""
    return io.Model.Input("model", tooltip=tooltip, extra_dict={ROLE: method.role})


def cache_device(optional: bool = False) -> io.Combo.Input:
    return io.Combo.Input(
        "cache_device",
        options=["auto", "default", "cpu", "cuda"],
        default="auto",
        optional=optional,
        advanced=True,
        tooltip="Where the cache keeps its tensors. 'default' is the sampling device; 'cpu' saves "
        "VRAM and costs a copy each step; 'auto' takes the CPU only where VRAM would run short. "
        "'cuda', which old workflows hold, means 'default'.",
    )


def window(measure: str, rare: bool = False) -> list[io.Float.Input]:
    return [
        io.Float.Input(
            name,
            default=default,
            min=0.0,
            max=1.0,
            step=0.01,
            optional=rare,
            advanced=rare,
            tooltip=f"Skip nothing {side} this share of {measure}.",
        )
        for name, default, side in (("start_percent", 0.0, "before"), ("end_percent", 1.0, "after"))
    ]


def timeout_input(work: str) -> io.Int.Input:
    tooltip = f"Seconds that {work} may take before the workers count as frozen."
    limits = {"default": DEFAULT_TIMEOUT, "min": 1, "max": 86400}
    return io.Int.Input("timeout", optional=True, advanced=True, tooltip=tooltip, **limits)


def never_cached() -> str:
    """Returns a new fingerprint. The usual NaN would spoil the JSON in saved PNGs."""
    return uuid.uuid4().hex
