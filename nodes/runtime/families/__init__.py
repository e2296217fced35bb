"""The only code that knows a model's insides."""

from typing import Any

from .base import Family
from .flux import FluxFamily
from .wan import WanFamily

FAMILIES: tuple[type[Family], ...] = (FluxFamily, WanFamily)
SUPPORTED = "FLUX.1 (dev, schnell, Kontext, Fill) and Wan 2.1 and 2.2 (T2V, I2V, VACE)"


def find_family(model: Any) -> Family | None:
    """The family of one of ComfyUI's `BaseModel`s."""
    network = getattr(model, "diffusion_model", None)
    network = getattr(network, "_orig_mod", network)  # under torch.compile
    return next((family(network) for family in FAMILIES if family.matches(network)), None)


def require_family(model: Any, node_name: str) -> Family:
    family = find_family(model)
    if family is None:
        raise ValueError(
            f"{node_name} does not support this model ({model_name(model)}). "
            f"It supports {SUPPORTED}. Apply Auto Cache works on any model."
        )
    return family


def model_name(model: Any) -> str:
    return type(getattr(model, "model_config", model)).__name__
