"""Which of a MODEL's patches and options go to the workers, and which are refused."""

import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import cast
from uuid import UUID

import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from torch.utils._pytree import tree_leaves

from ....blocks.compiling import SETTINGS
from ....models.family import Family
from ....models.registry import FAMILIES, find_family, model_name
from ....models.shard_plan import ShardPlan
from ....options import Options
from ...constants import compact
from ...core_patches import NormalizedAttentionGuidance, as_data
from ...layout import REPLICATED, Layout
from ...refusal import LeftInHost, refuse

OVERRIDE = "optimized_attention_override"
FOR_THE_HOST = ("wrappers", "callbacks")
TENSORS_THAT_MODELS_READ = ("sigmas", "sample_sigmas")


def sharded_family(model: BaseModel) -> tuple[Family, ShardPlan]:
    family = find_family(model)
    if family is None or family.shard_plan is None:
        supported = ", ".join(family.name for family in FAMILIES if family.shard_plan)
        raise ValueError(
            f"Sequence-Parallel Loader does not support this model ({model_name(model)}). It "
            f"supports {supported}. Use Load Diffusion Model."
        )
    return family, family.shard_plan


def check_patcher(patcher: ModelPatcher, family: Family, weights: str) -> None:
    for name in patcher.object_patches:
        if name.split(".")[0] == "diffusion_model":
            refuse(f"the object patch {name!r}")
    for name in vars(family.network).keys() & family.other_forwards:
        refuse(f"another pack's replacement of the model's {name}")
    if compiling := patcher.model_options.get(SETTINGS):
        if weights != REPLICATED:
            refuse(f"TorchCompileModel on {weights} weights", "Set weights to 'replicated'")
        if compiling["backend"] == "cudagraphs":
            refuse("CUDA graphs, which cannot hold an exchange between workers", "Choose inductor")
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


def sendable_options(options: Options, layout: Layout) -> Options:
    """Returns the options to send: plain data and ComfyUI's own patches. The rest stays here."""
    sent = {
        name: value if _is_plain(value) else LeftInHost(name)
        for name, value in options.items()
        if name not in FOR_THE_HOST
    }
    sent |= {name: compact(options[name]) for name in TENSORS_THAT_MODELS_READ if name in options}
    sent["patches"] = {
        name: [_portable(patch, f"the {name!r} patch {_name(patch)}") for patch in patches]
        for name, patches in options.get("patches", {}).items()
    }
    sent["patches_replace"] = {
        kind: {
            key: _portable(hook, f"the block patch {_name(hook)} on {key}")
            for key, hook in hooks.items()
        }
        for kind, hooks in options.get("patches_replace", {}).items()
    }
    if OVERRIDE in options:
        sent[OVERRIDE] = _portable(options[OVERRIDE], f"the {OVERRIDE} {_name(options[OVERRIDE])}")
    patches = tree_leaves(sent["patches"])
    if layout.tensor > 1 and any(isinstance(p, NormalizedAttentionGuidance) for p in patches):
        refuse("NAG under tensor_parallel, since it needs all heads", "Set weights to 'sharded'")
    return sent


def sendable_keywords(keywords: Options, options: Options, plan: ShardPlan) -> Options:
    for name in plan.whole_sequence_options:
        if {**options, **keywords}.get(name) is not None:
            refuse(f"the option {name!r}")
    return {
        name: value if all(map(_is_model_input, tree_leaves(value))) else LeftInHost(name)
        for name, value in keywords.items()
    }


def _portable(patch: object, description: str) -> object:
    return as_data(patch) or refuse(description)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return type(value) is dict and all(map(_is_plain, [*value, *value.values()]))
    if type(value) in (list, tuple, torch.Size):
        return all(map(_is_plain, cast(Iterable[object], value)))
    return value is None or type(value) in (bool, int, float, str, UUID, torch.dtype)


def _is_model_input(value: object) -> bool:
    is_comfyuis = type(value).__module__.startswith("comfy.ldm.")  # as MiniMax H3's layout is
    return isinstance(value, torch.Tensor) or is_comfyuis or _is_plain(value)


def _name(code: object) -> str:
    return str(getattr(code, "__qualname__", type(code).__qualname__))
