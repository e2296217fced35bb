"""What cannot reach the workers is refused by name. Ignoring it would change the picture."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher

from ...models.family import Family
from ...models.registry import FAMILIES, find_family, model_name
from ...models.shard_plan import ShardPlan
from ...options import Options
from ..layout import Layout


def refuse(what: str, remedy: str = "Remove the node that adds it") -> NoReturn:
    raise ValueError(
        f"Sequence-Parallel Loader cannot work with {what}. {remedy}, or load the model with "
        "Load Diffusion Model."
    )


def sharded_family(model: BaseModel) -> tuple[Family, ShardPlan]:
    family = find_family(model)
    if family is None or family.shard_plan is None:
        supported = ", and ".join(f.shard_plan.covers for f in FAMILIES if f.shard_plan)
        raise ValueError(
            f"Sequence-Parallel Loader does not support this model ({model_name(model)}). It "
            f"supports {supported}. Use Load Diffusion Model."
        )
    return family, family.shard_plan


def check_patcher(patcher: ModelPatcher, family: Family) -> None:
    for name in patcher.object_patches:
        if name.split(".")[0] == "diffusion_model":
            refuse(f"the object patch {name!r}")
    for name in vars(family.network).keys() & family.other_forwards:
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
    options: Options, keywords: Options, plan: ShardPlan, layout: Layout
) -> Options:
    """The options that are plain data. Other objects serve wrappers, which run in the host."""
    for name, patches in options.get("patches", {}).items():
        for patch in patches:
            refuse(f"the {name!r} patch {_name(patch)}")
    for hooks in options.get("patches_replace", {}).values():
        for key, hook in hooks.items():
            refuse(f"the block patch {_name(hook)} on {key}")
    for name, value in {**options, **keywords}.items():
        if callable(value) or (name in plan.whole_sequence_options and value is not None):
            refuse(f"the option {name!r}")
    if (method := keywords.get("ref_latents_method")) in plan.whole_sequence_reference_methods:
        refuse(f"the reference method {method!r}", "Choose another method")
    if plan.mask_keyword and keywords.get(plan.mask_keyword) is not None and layout.ring > 1:
        refuse("an attention mask under Ring attention", "Set layout to 'ulysses'")
    return {name: value for name, value in options.items() if _is_plain(value)}


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _name(code: object) -> str:
    return str(getattr(code, "__qualname__", type(code).__qualname__))
