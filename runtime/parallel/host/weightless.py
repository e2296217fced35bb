"""ComfyUI's own model classes with no weights, so that its nodes find every shape in them."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from comfy.model_base import BaseModel
from torch.nn import Module, Parameter
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ...models.family import Family
from ...options import Options
from ..messages import Latent, ModelDescription
from ..refusal import refuse


class AbsentWeight(torch.Tensor):
    """A stand-in with a weight's shape and dtype. Reading its values raises an error."""

    key: str

    @staticmethod
    def __new__(cls, key: str, shape: torch.Size, dtype: torch.dtype) -> "AbsentWeight":
        weight = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=torch.device("meta")
        )
        weight.key = key
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: object, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        weight = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        if func is torch.ops.aten.detach.default:  # as `state_dict` does
            with torch.inference_mode(False):  # as the weight was made
                return cls(weight.key, weight.shape, weight.dtype)
        refuse(
            f"a node that reads the weight {weight.key}, which only the workers have",
            "Remove that node",
        )

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"AbsentWeight({self.key})"


class _WithoutRandomValues(TorchFunctionMode):
    """Skips the random initialisation of new layers, which torch cannot do in fp8."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def build(description: ModelDescription) -> BaseModel:
    config = description.config_class(description.config_fields["unet_config"])
    vars(config).update(description.config_fields)
    config.custom_operations = torch.nn  # ComfyUI's own may make no weight until one is loaded
    with _WithoutRandomValues():
        model = config.get_model({}, "", device=torch.device("meta"))
    for key, weight in list(model.named_parameters()):
        set_shape(model, key, weight.shape)
    return model


def set_shape(model: BaseModel, key: str, shape: torch.Size) -> torch.Size:
    """Replaces a weight by a stand-in of this shape, and returns the shape that it had."""
    path, _, name = key.rpartition(".")
    layer = model.get_submodule(path)
    before = getattr(layer, name)
    with torch.inference_mode(False):
        setattr(layer, name, Parameter(AbsentWeight(key, shape, before.dtype), requires_grad=False))
    return before.shape


def lead_to_workers(
    family: Family,
    forward: Callable[[Latent, torch.Tensor, Options], Latent],
    call: Callable[..., object],
) -> None:
    """Sends model calls to `forward` from below the DIFFUSION_MODEL wrappers, which stay here.

    A layer that ComfyUI or another node calls by itself goes to `call`, with its path.
    """
    network = family.network
    names = list(inspect.signature(getattr(network, family.inner_forward)).parameters)

    def inner_forward(*args: object, **kwargs: object) -> Latent:
        keywords: Options = {**dict(zip(names, args, strict=False)), **kwargs}
        x, timestep = (keywords.pop(name) for name in names[:2])
        return forward(x, timestep, keywords)

    setattr(network, family.inner_forward, inner_forward)
    for path, module in network.named_modules():
        vars(module)["_apply"] = partial(_unmoved, module)  # what `to` and `cuda` lead to
        if path and next(module.parameters(), None) is not None:
            vars(module)["forward"] = partial(call, path)


def _unmoved(module: Module, *args: object, **kwargs: object) -> Module:
    return module
