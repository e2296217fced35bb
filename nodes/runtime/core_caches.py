"""ComfyUI's own EasyCache and LazyCache, which must not run on top of a cache of ours."""

from functools import partial
from typing import Any

from comfy.patcher_extension import WrapperExecutor, WrappersMP

OPTION = "easycache"  # both keep their settings here
WRAPPER_KEYS = ("easycache", "lazycache")
BEFORE, AFTER = "slipstream_before", "slipstream_after"


def name_in(model_options: dict[str, Any]) -> str | None:
    holder = model_options.get("transformer_options", {}).get(OPTION)
    return None if holder is None else str(getattr(holder, "name", "EasyCache"))


def remove_from(clone: Any) -> None:
    clone.model_options["transformer_options"].pop(OPTION, None)
    for kind in clone.wrappers:
        for key in WRAPPER_KEYS:
            clone.remove_wrappers_with_key(kind, key)


def watched(options: dict[str, Any], passed: list[str]) -> dict[str, Any]:
    """Lists whether a call comes to EasyCache and goes past it, where no block shows that."""

    def mark(place: str, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Any:
        passed.append(place)
        return executor(*args, **kwargs)

    kind, wrappers = WrappersMP.DIFFUSION_MODEL, options.get("wrappers", {})
    around = {
        BEFORE: [partial(mark, BEFORE)],
        **wrappers.get(kind, {}),
        AFTER: [partial(mark, AFTER)],
    }
    return {**options, "wrappers": {**wrappers, kind: around}}
