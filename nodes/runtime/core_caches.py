"""ComfyUI's own EasyCache and LazyCache, which must not run on top of a cache of ours."""

from typing import Any

OPTION = "easycache"  # both keep their settings here
WRAPPER_KEYS = ("easycache", "lazycache")


def name_in(model_options: dict[str, Any]) -> str | None:
    holder = model_options.get("transformer_options", {}).get(OPTION)
    return None if holder is None else str(getattr(holder, "name", "EasyCache"))


def remove_from(clone: Any) -> None:
    clone.model_options["transformer_options"].pop(OPTION, None)
    for kind in clone.wrappers:
        for key in WRAPPER_KEYS:
            clone.remove_wrappers_with_key(kind, key)
