"""Shallow copies of a module with other parts in it, which share its weights and leave it be."""

import copy
import inspect
from collections.abc import Callable
from functools import cache

from torch.nn import Module

from ..options import Options


def uncompiled(module: Module) -> Module:
    return getattr(module, "_orig_mod", module)


def twin(module: Module, children: dict[str, Module] | None = None, **attributes: object) -> Module:
    result = copy.copy(module)
    vars(result).update(attributes, _modules={**module._modules, **(children or {})})
    return result


def parameter_names(module: Module) -> list[str]:
    return _parameter_names(type(uncompiled(module)).forward)


@cache
def _parameter_names(forward: Callable[..., object]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def named_arguments(module: Module, args: tuple[object, ...], kwargs: Options) -> Options:
    return {**dict(zip(parameter_names(module), args, strict=False)), **kwargs}
