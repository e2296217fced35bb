"""Turns ComfyUI's own patches, which are closures, into plain data that workers can call."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import comfy.ldm.modules.attention
import torch
from comfy.model_patcher import ModelPatcher

from ..options import Options

BACKEND_SETTER = "set_model_optimized_attention.<locals>.optimized_attention_override"


@dataclass(frozen=True)
class SkippedBlock:
    """The block patch of skip-layer guidance, which passes its input through."""

    def __call__(self, args: Options, extra: Options) -> Options:
        return args


@dataclass(frozen=True)
class NormalizedAttentionGuidance:
    """ComfyUI's NAG patch. It works token by token, so a rank can apply it to its share."""

    settings: tuple[tuple[str, float], ...]

    @torch.compiler.disable
    def __call__(self, output: torch.Tensor, options: Options) -> torch.Tensor:
        return _cores_guidance(self.settings)(output, options)


@cache
def _cores_guidance(settings: tuple[tuple[str, float], ...]) -> Callable[..., torch.Tensor]:
    from comfy_extras.nodes_nag import NAGuidance

    empty = ModelPatcher(torch.nn.Module(), torch.device("cpu"), torch.device("cpu"))
    options = NAGuidance.execute(empty, **dict(settings))[0].model_options
    return options["transformer_options"]["patches"]["attn1_output_patch"][0]


@dataclass(frozen=True)
class AttentionBackend:
    name: str

    def __call__(self, default: object, *args: object, **kwargs: object) -> torch.Tensor:
        backend: Any = comfy.ldm.modules.attention.get_attention_function(self.name)
        return backend(*args, **kwargs)


def as_data(patch: object) -> object | None:
    """Returns one of ComfyUI's own patches as picklable data, and None for any other patch."""
    if not inspect.isfunction(patch):
        return None
    file, held = Path(patch.__code__.co_filename), inspect.getclosurevars(patch).nonlocals
    origin = (file.parent.name, file.stem, patch.__name__)
    if origin == ("comfy_extras", "nodes_slg", "skip"):
        return SkippedBlock()
    if origin == ("comfy_extras", "nodes_nag", "nag_attention_output_patch"):
        return NormalizedAttentionGuidance(tuple(held.items()))
    if patch.__qualname__.endswith(BACKEND_SETTER):
        for name, backend in comfy.ldm.modules.attention.REGISTERED_ATTENTION_FUNCTIONS.items():
            is_cores = backend.__module__ == comfy.ldm.modules.attention.__name__
            if is_cores and backend in held.values():
                return AttentionBackend(name)
    return None
