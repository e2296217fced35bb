"""A model that no family knows. Its main list of blocks is cached if a trial shows that to be safe.

The trial is the run's first call. It watches how each block's results reach the next. It then
calls the model again with every block left out and the last one's results put back: the same
answer proves that nothing else reads what the blocks made.
"""

import weakref
from collections.abc import Callable

import torch
from torch.nn import Module

from ..options import Options
from .family import DOUBLE, BlockKey, ImageAndText
from .twins import named_arguments, parameter_names, uncompiled

LEAST_BLOCKS = 3
TEXT_NAMES = ("txt", "text", "context", "encoder", "cond")


class NotCacheable(ValueError):
    """A block cache cannot work on this model. The message says why."""


class Generic(ImageAndText):
    text_is_output = True  # an unknown model might read it

    def __init__(self, network: Module) -> None:
        super().__init__(network)
        self.name = type(network).__name__
        if not isinstance(network, Module):
            raise NotCacheable("torch does not run it")
        lists = [(n, m) for n, m in network.named_children() if isinstance(m, torch.nn.ModuleList)]
        attribute, blocks = max(
            lists, key=lambda item: _size(item[1]), default=("", torch.nn.ModuleList())
        )
        kinds = {type(uncompiled(block)) for block in blocks}
        if len(blocks) < LEAST_BLOCKS or len(kinds) > 1 or 2 * _size(blocks) < _size(network):
            raise NotCacheable("no one list of like blocks holds most of its weights")
        if isinstance(blocks[0], torch.nn.Sequential):
            raise NotCacheable("it is a UNet")
        if any("cache" in name for name in parameter_names(blocks[0])):
            raise NotCacheable("its blocks fill a cache that later calls read")
        self.stacks = {DOUBLE: attribute}

    def trial(self, call: Callable[[Module], torch.Tensor]) -> torch.Tensor:
        """Learns `parameters`, and returns the model's answer. `call` runs it with a network."""
        watcher = _Watcher(len(self.blocks))
        answer = call(self.with_forwards(watcher.watch))
        if watcher.order != list(range(watcher.count)):
            raise NotCacheable("its blocks do not each run once, in order")
        if not watcher.carried:
            raise NotCacheable("its blocks do not hand one or two streams of tokens to each other")
        replayed = call(self.with_forwards(watcher.replay))
        if not torch.allclose(answer, replayed, rtol=1e-4, atol=1e-4, equal_nan=True):
            raise NotCacheable("it reads what its inner blocks make")
        image = min(watcher.carried, key=lambda name: any(word in name for word in TEXT_NAMES))
        roles = {"img" if name == image else "txt": name for name in watcher.carried}
        self.parameters = {DOUBLE: roles}
        return answer


class _Watcher:
    def __init__(self, count: int) -> None:
        self.count = count
        self.order: list[int] = []
        self.carried: list[str] = []  # the parameters that take a block's results, in their order
        self._results: list[torch.Tensor] = []
        self._earlier: list[weakref.ref[torch.Tensor]] = []
        self._first_shapes: dict[str, torch.Size | None] = {}

    def watch(self, key: BlockKey, block: Module, /, *args: object, **kwargs: object) -> object:
        given = named_arguments(block, args, kwargs)
        self.order.append(key[1])
        self._follow(given)
        if not self._first_shapes:
            self._first_shapes = {name: getattr(v, "shape", None) for name, v in given.items()}
        results = block(*args, **kwargs)
        self._results = list(results) if isinstance(results, tuple) else [results]
        if len(self._results) > 2 or not all(map(torch.is_tensor, self._results)):
            raise NotCacheable("its blocks return more than one or two streams of tokens")
        shapes = [result.shape for result in self._results]
        if self.carried and shapes != [self._first_shapes[name] for name in self.carried]:
            raise NotCacheable("its tokens change shape between blocks")
        self._earlier += map(weakref.ref, self._results)
        if key[1] == self.count - 1:
            self._results = [result.clone() for result in self._results]
        return results

    def _follow(self, given: Options) -> None:
        names = [
            next((name for name, value in given.items() if value is result), "")
            for result in self._results
        ]
        if all(names) and not self.carried:
            self.carried = names
        others = [value for name, value in given.items() if name not in {*names, *self.carried}]
        if any(value is held() for value in others if value is not None for held in self._earlier):
            raise NotCacheable("it has long skip connections between its blocks")

    def replay(self, key: BlockKey, block: Module, /, *args: object, **kwargs: object) -> object:
        given = named_arguments(block, args, kwargs)
        is_last = key[1] == self.count - 1
        results = self._results if is_last else [given[name].clone() for name in self.carried]
        return tuple(results) if len(results) > 1 else results[0]


def _size(module: Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
