"""ComfyUI's nested option dictionaries, and changed copies of them."""

from collections.abc import Callable
from typing import Any

Options = dict[str, Any]  # model_options, transformer_options, a conditioning, a call's keywords
Wrapper = Callable[..., object]
ROLE = "slipstream_role"  # Under this key, a node's MODEL input says what its method does.
SPEED_UP_NODE, PINNED, CARRIED = "SlipstreamSpeedUp", "pinned:", "carried:"  # Plans begin so.
SAVED_PLAN = "slipstream_plan"  # It names the plan in a node's properties and in its `_meta`.


def with_wrapper(
    options: Options, kind: str, key: str, wrapper: Wrapper, outermost: bool = False
) -> Options:
    """A copy of `transformer_options` with one more wrapper, inside or outside all the others."""
    wrappers = options.get("wrappers", {})
    ours, others = {key: [wrapper]}, wrappers.get(kind, {})
    chain = {**ours, **others} if outermost else {**others, **ours}
    return {**options, "wrappers": {**wrappers, kind: chain}}
