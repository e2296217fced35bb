"""Shallow copies of a network with other blocks in it, which share its weights and leave it be."""

import copy
import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .families.base import BlockKey, Family


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def twin(module: Any, children: dict[str, Any] | None = None, **attributes: Any) -> Any:
    result = copy.copy(module)
    vars(result).update(attributes, _modules={**module._modules, **(children or {})})
    return result


def with_blocks(family: "Family", blocks: dict["BlockKey", Any]) -> Any:
    """A twin of the family's network that runs `blocks` in the place of its own."""
    stacks = {
        attribute: twin(
            getattr(family.network, attribute),
            {str(index): block for (its_kind, index), block in blocks.items() if its_kind == kind},
        )
        for kind, attribute in family.stacks.items()
    }
    return twin(family.network, stacks)


def with_forwards(family: "Family", forward: Callable[..., Any]) -> Any:
    """A twin whose loop calls `forward(key, block, *args, **kwargs)` for each block."""
    # The block's own module hooks fire when it really runs.
    unhooked: dict[str, Any] = {"_forward_hooks": {}, "_forward_pre_hooks": {}}
    shims = {
        key: twin(uncompiled(block), forward=partial(forward, key, block), **unhooked)
        for key, block in family.blocks.items()
    }
    return with_blocks(family, shims)


def parameter_names(block: Any) -> list[str]:
    return _parameter_names(type(uncompiled(block)).forward)


@cache
def _parameter_names(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def named_arguments(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(parameter_names(block), args, strict=False)), **kwargs}
