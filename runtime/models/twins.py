"""Makes twins: shallow copies of a module that share its weights but hold other parts."""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from torch.nn import Module

from ..options import Options


def uncompiled(module: Module) -> Module:
    return getattr(module, "_orig_mod", module)


def twin(module: Module, children: dict[str, Module] | None = None, **attributes: object) -> Module:
    result = copy.copy(module)
    vars(result).update(attributes, _modules={**module._modules, **(children or {})})
    return result


def modules_at(module: Module, path: str) -> Iterator[Module]:
    """Yields the modules at a dotted path, if there are any. `*` stands for any one child."""
    name, _, rest = path.partition(".")
    for child_name, child in module.named_children():
        if name in ("*", child_name):
            yield from modules_at(child, rest) if rest else [child]


def linear_layers(module: Module) -> dict[str, Any]:
    """Finds the linear layers by path, including quantised ones, which are no `torch.nn.Linear`."""
    return {
        path: layer
        for path, layer in module.named_modules()
        if hasattr(layer, "in_features") and getattr(layer, "weight", None) is not None
    }


def with_twins(module: Module, path: str, forward: Callable[[Module], object]) -> Module:
    """Returns a twin in which each module at `path` has the forward that `forward` makes for it."""
    if not path:
        return twin(module, forward=forward(module))
    name, _, rest = path.partition(".")
    children = {
        child_name: with_twins(child, rest, forward)
        for child_name, child in module.named_children()
        if name in ("*", child_name)
    }
    return twin(module, children) if children else module


def parameter_names(module: Module) -> list[str]:
    return _parameter_names(type(uncompiled(module)).forward)


@cache
def _parameter_names(forward: Callable[..., object]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def named_arguments(module: Module, args: tuple[object, ...], kwargs: Options) -> Options:
    return {**dict(zip(parameter_names(module), args, strict=False)), **kwargs}
