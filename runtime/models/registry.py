"""Finds a model's family."""

from contextlib import suppress

from comfy.model_base import BaseModel

from .families.flux import Chroma, Flux, Flux2, HunyuanVideo
from .families.hidream import HiDream
from .families.krea import Krea2
from .families.ltx import Ltx2, LtxVideo
from .families.lumina import Lumina
from .families.minimax import MiniMaxH3
from .families.qwen_image import QwenImage, QwenImage21
from .families.sd3 import SD3
from .families.wan import Wan
from .family import Family
from .generic import Generic, NotCacheable
from .twins import uncompiled

# The first that matches a network is its family.
FAMILIES: list[type[Family]] = [
    *(Flux, Flux2, Chroma, HunyuanVideo, Wan, LtxVideo, Ltx2, MiniMaxH3),
    *(QwenImage, QwenImage21, Krea2, SD3, Lumina, HiDream),
]


def _family(model: BaseModel) -> Family:
    network = uncompiled(model.diffusion_model)
    return next((family for family in FAMILIES if family.matches(network)), Generic)(network)


def find_family(model: BaseModel) -> Family | None:
    with suppress(NotCacheable):
        return _family(model)
    return None


def require_family(model: BaseModel, cache_name: str) -> Family:
    try:
        return _family(model)
    except NotCacheable as cause:
        raise unsupported(model, cache_name, cause) from None


def unsupported(model: BaseModel, cache_name: str, cause: NotCacheable) -> ValueError:
    return ValueError(
        f"{cache_name} does not support this model ({model_name(model)}): {cause}. "
        "Use Apply Auto Cache, which works on any model."
    )


def model_name(model: BaseModel) -> str:
    return type(getattr(model, "model_config", model)).__name__
