"""The only code that knows a model's insides."""

from contextlib import suppress
from typing import Any

from ..twins import uncompiled
from .base import Family
from .flux import Chroma, Flux, Flux2, HunyuanVideo
from .generic import Generic, NotCacheable
from .hidream import HiDream
from .ltx import Ltx2, LtxVideo
from .lumina import Lumina
from .qwen_image import QwenImage
from .sd3 import SD3
from .wan import Wan, WanVariant

FAMILIES: tuple[type[Family], ...] = (
    *(Flux, Flux2, Chroma, HunyuanVideo, Wan, WanVariant),
    *(QwenImage, LtxVideo, Ltx2, SD3, Lumina, HiDream),
)


def _family(model: Any) -> Family:
    network = uncompiled(model.diffusion_model)
    return next((family for family in FAMILIES if family.matches(network)), Generic)(network)


def find_family(model: Any) -> Family | None:
    """The family of one of ComfyUI's `BaseModel`s."""
    with suppress(NotCacheable):
        return _family(model)
    return None


def require_family(model: Any, cache_name: str) -> Family:
    try:
        return _family(model)
    except NotCacheable as cause:
        raise unsupported(model, cache_name, cause) from None


def unsupported(model: Any, cache_name: str, cause: NotCacheable) -> ValueError:
    return ValueError(
        f"{cache_name} does not support this model ({model_name(model)}): {cause}. "
        "Use Apply Auto Cache, which works on any model."
    )


def model_name(model: Any) -> str:
    return type(getattr(model, "model_config", model)).__name__
