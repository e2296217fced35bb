"""Carries out a family's shard plan for one model call, through hooks on the network's modules."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import torch
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from ...models.family import BlockArgs
from ...models.shard_plan import AttentionMask, Cut, PerFrame, PerToken, ShardPlan
from ...models.twins import named_arguments
from ...options import Options
from ..messages import Control
from .exchange import Exchange

Arguments = tuple[tuple[object, ...], Options]


class ShardedCall:
    """Tokens are shared out before the first block, and gathered after the output head."""

    def __init__(self, plan: ShardPlan, exchange: Exchange, control: Control | None) -> None:
        self._plan, self._exchange, self._control = plan, exchange, control
        self._cuts = WeakIdKeyDictionary()  # most inputs are the same for every block

    def hook(self, network: Module) -> ExitStack:
        """Until the result is closed."""
        hooks, plan = ExitStack(), self._plan
        changes: list[tuple[str, Callable[..., Arguments]]] = [
            *((path, partial(self._cut_inputs, cuts)) for path, cuts in plan.inputs.items()),
            *((path, self._attend_to_all) for path in plan.attention),
        ]
        for path, change in changes:
            for module in modules_at(network, path):
                hooks.enter_context(module.register_forward_pre_hook(change, with_kwargs=True))
        head = network.get_submodule(plan.gather_after)
        hooks.enter_context(head.register_forward_hook(self._gather))
        return hooks

    def share_out(self, args: BlockArgs) -> BlockArgs:
        exchange, names, device = self._exchange, self._plan.sequences, args["img"].device
        lengths = [args[name].shape[1] for name in names]
        exchange.declare(lengths)
        self._output_length, self._length = args["img"].shape[1], sum(lengths)
        sequences = torch.arange(self._length, device=device).split(lengths)
        by_rank = [
            torch.cat([indices[exchange.part(len(indices), rank)] for indices in sequences])
            for rank in range(exchange.count)
        ]
        # Ulysses lines up the ranks' tokens one rank after another.
        self._own_tokens, self._all_tokens = by_rank[exchange.rank], torch.cat(by_rank)
        part = exchange.part(self._output_length)
        for residuals in (self._control or {}).values():  # these may end before reference images
            residuals[:] = [None if r is None else r[:, part].to(device) for r in residuals]
        return {**args, **{name: exchange.take(args[name]) for name in names}}

    def reduce(self, sums: torch.Tensor) -> torch.Tensor:
        return self._exchange.reduce(sums)

    def _cut_inputs(
        self, cuts: dict[str, Cut], module: Module, args: tuple[object, ...], kwargs: Options
    ) -> Arguments:
        given = named_arguments(module, args, kwargs)
        for name, cut in cuts.items():
            if (tensor := given.get(name)) is not None:
                given[name] = self._cut_once(tensor, cut)
        return (), given

    def _cut_once(self, tensor: torch.Tensor, cut: Cut) -> torch.Tensor:
        own = self._cuts.get(tensor)
        if own is None and (own := self._cut(tensor, cut)) is not tensor:
            self._cuts[tensor] = own
        return own

    def _cut(self, tensor: torch.Tensor, cut: Cut) -> torch.Tensor:
        match cut:
            case PerToken(axis):
                return tensor.index_select(axis, self._own_tokens)
            case PerFrame(ndim) if tensor.ndim == ndim and tensor.shape[1] > 1:
                # A shard need not end with a frame, so each token gets its own entry.
                tokens_a_frame = -(-self._length // tensor.shape[1])
                return tensor.index_select(1, self._own_tokens // tokens_a_frame)
            case AttentionMask():
                for axis in (-2, -1):
                    if tensor.shape[axis] > 1:
                        tensor = tensor.index_select(axis, self._all_tokens)
        return tensor

    def _attend_to_all(
        self, module: Module, args: tuple[object, ...], kwargs: Options
    ) -> Arguments:
        given = named_arguments(module, args, kwargs)
        override = {"optimized_attention_override": self._exchange.attend}
        return (), {**given, "transformer_options": {**given["transformer_options"], **override}}

    def _gather(self, module: Module, args: object, tokens: torch.Tensor) -> torch.Tensor:
        return self._exchange.gather(tokens, self._output_length)


def modules_at(module: Module, path: str) -> Iterator[Module]:
    """Those that a plan's path names. A variant of the model may lack them."""
    name, _, rest = path.partition(".")
    for child_name, child in module.named_children():
        if name in ("*", child_name):
            yield from modules_at(child, rest) if rest else [child]
