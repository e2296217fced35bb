"""What cannot reach the workers is refused by name. Ignoring it would change the picture."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from ..families import find_family, model_name
from .layout import Layout

# Newer ComfyUI's FLUX reads these, and each assumes that one process has every token.
WHOLE_SEQUENCE_FEATURES = ("view_grid", "token_keep", "chunked_attention_override")


def refuse(what: str, remedy: str = "Remove the node that adds it") -> NoReturn:
    raise ValueError(
        f"Sequence-Parallel Loader cannot work with {what}. {remedy}, or load the model with "
        "Load Diffusion Model."
    )


def sharded_family(model: Any) -> Any:
    family = find_family(model)
    if family is None or family.sharding is None:
        raise ValueError(
            f"Sequence-Parallel Loader does not support this model ({model_name(model)}). It "
            "supports FLUX.1, and Wan 2.1 and 2.2 (T2V, I2V, VACE). Use Load Diffusion Model."
        )
    return family


def check_patcher(patcher: Any) -> None:
    for name in patcher.object_patches:
        if name.split(".")[0] == "diffusion_model":
            refuse(f"the object patch {name!r}")
    for name in vars(patcher.model.diffusion_model).keys() & {"forward", "forward_orig"}:
        refuse(f"another pack's replacement of the model's {name}")
    if "torch_compile_kwargs" in patcher.model_options:
        refuse("TorchCompileModel")
    if patcher.hook_patches:
        refuse("hook LoRAs", "Use a plain LoRA loader")
    for kind, names in (
        ("weight wrapper", patcher.weight_wrapper_patches),
        ("injection", patcher.injections),
    ):
        for name in names:
            refuse(f"the {kind} {name!r}")
    if patcher.get_additional_models_with_key("multigpu"):
        refuse("core's multi-GPU CFG split", "Turn on cfg_parallel instead")


@contextmanager
def unsendable_weight_patches() -> Iterator[None]:
    try:
        yield
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        refuse(f"a weight patch that holds code, such as a model merge ({error})")


def sendable_options(
    options: dict[str, Any], keywords: dict[str, Any], layout: Layout
) -> dict[str, Any]:
    """The options that are plain data. Other objects serve wrappers, which run in the host."""
    for name, patches in options.get("patches", {}).items():
        for patch in patches:
            refuse(f"the {name!r} patch {_name(patch)}")
    for hooks in options.get("patches_replace", {}).values():
        for key, hook in hooks.items():
            refuse(f"the block patch {_name(hook)} on {key}")
    for name, value in {**options, **keywords}.items():
        if callable(value) or (name in WHOLE_SEQUENCE_FEATURES and value is not None):
            refuse(f"the option {name!r}")
    if keywords.get("ref_latents_method") == "index_timestep_zero":
        refuse("the reference method 'index_timestep_zero'", "Choose another method")
    if keywords.get("attention_mask") is not None and layout.ring > 1:
        refuse("an attention mask under Ring attention", "Set layout to 'ulysses'")
    return {name: value for name, value in options.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _name(code: Any) -> str:
    return str(getattr(code, "__qualname__", type(code).__qualname__))
