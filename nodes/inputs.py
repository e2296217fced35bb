"""What the nodes' schemas share."""

from comfy_api.latest import io

CATEGORY = "slipstream"


def cache_device(optional: bool = False) -> io.Combo.Input:
    return io.Combo.Input(
        "cache_device",
        options=["default", "cpu", "cuda"],
        default="default",
        optional=optional,
        advanced=True,
        tooltip="Where the cache keeps its tensors. 'default' is the sampling device; 'cpu' saves "
        "VRAM and costs a copy each step. 'cuda', which old workflows hold, means 'default'.",
    )
