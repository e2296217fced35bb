"""The block hooks of one model call: count the blocks, and compute or skip a span of them."""

from collections.abc import Callable, Container
from functools import partial
from itertools import islice
from typing import Protocol

import torch
from torch.nn import Module
from torch.utils._pytree import tree_map

from ...cache_backends.decision import Decision, Reason, SpanCache, Tokens, storage_device
from ..models.family import BlockArgs, BlockKey, Family
from ..models.twins import named_arguments
from ..options import Options
from ..reporting.records import CallOutcome
from .spans import Span

Hook = Callable[[BlockArgs, Options], BlockArgs]
INTERFERENCE = (
    "Another node changes the number of tokens, or leaves out blocks, inside the model. "
    "A block cache cannot work with it: remove one of the two."
)


class Shard(Protocol):
    """A worker's share of a call's tokens."""

    def share_out(self, args: BlockArgs) -> BlockArgs:
        """Returns the first block's arguments with only this worker's tokens."""

    def expect(self, key: BlockKey | None) -> None:
        """Hears, as a block starts, which block is sure to run next, to fetch its weights."""

    def for_signal(self, args: BlockArgs) -> BlockArgs:
        """Cuts the other arguments that TeaCache reads to this worker's tokens."""

    def collect(self, results: BlockArgs) -> BlockArgs:
        """Gathers all tokens into the last block's results, if what follows needs them."""

    def reduce(self, sums: torch.Tensor) -> torch.Tensor:
        """Returns the sum over all workers that share the call."""


class BlockHooks:
    _cache: SpanCache  # set when the first block runs

    def __init__(self, family: Family, span: Span | Reason, step: int, shard: Shard | None) -> None:
        """`span` holds the blocks that a cache may skip, or the reason why there are none."""
        self._keys = {key: index for index, key in enumerate(family.blocks)}
        self._replaced: Container[BlockKey] = ()  # by other nodes, which may leave them out
        self._hooks_called = 0
        self._blocks_run = 0
        self._decision = Decision(span if isinstance(span, Reason) else Reason.HOOKS_NOT_CALLED)
        self._family = family
        self._span = span if isinstance(span, Span) else None
        self._step, self._shard = step, shard
        self._skipping = False
        self._model_input: torch.Tensor | None = None
        self._held: Tokens | None = None  # the span's input, or its output when skipping

    def added_to(self, options: Options) -> Options:
        """Returns the options with our block hooks, each wrapped around any that is there."""
        replacements = options.get("patches_replace", {})
        self._replaced = others = replacements.get("dit", {})
        ours = {key: partial(self._hook, key, others.get(key)) for key in self._keys}
        return {**options, "patches_replace": {**replacements, "dit": others | ours}}

    def run_block(self, key: BlockKey, block: Module, /, *args: object, **kwargs: object) -> object:
        """Runs a block through our hook, in a model whose block loop has no hooks of its own."""
        assert self._family.parameters is not None
        names, given = self._family.parameters[key[0]], named_arguments(block, args, kwargs)
        streams = [role for role in names if role in ("img", "txt")]

        def original_block(state: BlockArgs) -> BlockArgs:
            if self._shard is None:  # nothing else changes a running block's input
                results = block(*args, **kwargs)
            else:
                results = block(**given | {names[role]: state[role] for role in streams})
            return dict(zip(streams, results if len(streams) > 1 else [results], strict=True))

        state = {role: given[name] for role, name in names.items()}
        results = self._hook(key, None, state, {"original_block": original_block})
        return tuple(results[role] for role in streams) if len(streams) > 1 else results["img"]

    def outcome(self, keywords: Options) -> CallOutcome:
        if self._held is not None:  # the span began and never ended
            raise RuntimeError(INTERFERENCE)
        unhooked = self._family.unhooked_blocks(keywords)
        ran = self._blocks_run + unhooked if self._hooks_called else None
        return CallOutcome(self._decision, ran, len(self._keys) + unhooked)

    def _hook(
        self, key: BlockKey, inner: Hook | None, args: BlockArgs, extra: Options
    ) -> BlockArgs:
        self._hooks_called += 1
        shard, index = self._shard, self._keys[key]
        if shard is not None and index == 0:
            args = shard.share_out(args)
        results = self._run_or_skip(key, inner, args, extra)
        return shard.collect(results) if shard and index == len(self._keys) - 1 else results

    def _run_or_skip(
        self, key: BlockKey, inner: Hook | None, args: BlockArgs, extra: Options
    ) -> BlockArgs:
        span, index = self._span, self._keys[key]
        if span is not None and index in (0, span.first):
            args = self._enter(span, index, key, args)
        if span is not None and self._skipping:
            return self._skipped(key, args) if index == span.last else args
        if self._shard is not None:
            self._shard.expect(None if inner else self._sure_to_follow(index))
        block = partial(self._counted, extra["original_block"])
        results = block(args) if inner is None else inner(args, {**extra, "original_block": block})
        if span is not None and index == span.last:
            self._remember(key, results)
        return results

    def _sure_to_follow(self, index: int) -> BlockKey | None:
        key = next(islice(self._keys, index + 1, None), None)
        is_undecided = self._span is not None and self._span.first == index + 1
        return None if is_undecided or key in self._replaced else key

    def _counted(self, block: Callable[[BlockArgs], BlockArgs], args: BlockArgs) -> BlockArgs:
        self._blocks_run += 1
        return block(args)

    def _enter(self, span: Span, index: int, key: BlockKey, args: BlockArgs) -> BlockArgs:
        tokens = self._family.read(key, args)
        if index == 0:
            self._cache = span.cache_for(tuple(part.shape for part in tokens if part is not None))
        if index < span.first:
            self._model_input = _kept(tokens.image, span.cache_device)
            return args
        probe = self._probe(span, args, tokens.image)  # raises if block 0 was left out
        reduce = self._shard.reduce if self._shard else None
        self._decision = self._cache.decide(probe, self._step, reduce)
        self._skipping = self._decision.reuse
        text_is_read = span.last < len(self._keys) - 1 or self._family.text_is_output
        text = tokens.text if text_is_read else None
        if not self._skipping:
            kept_text = None if text is None else _kept(text, span.cache_device)
            self._held = Tokens(_kept(tokens.image, span.cache_device), kept_text)
            return args
        residual = self._cache.recall()
        new_text = None if text is None or residual.text is None else _plus(text, residual.text)
        self._held = Tokens(_plus(tokens.image, residual.image), new_text)
        # VACE reads the model's input again, after adding in place to what block 0 returns.
        return {**args, "img": tree_map(torch.clone, args["img"])} if index == 0 else args

    def _probe(self, span: Span, args: BlockArgs, image: torch.Tensor) -> torch.Tensor:
        if span.signal is not None:
            return span.signal(self._shard.for_signal(args) if self._shard else args)
        start, self._model_input = self._model_input, None
        return _change_since(start, image)

    def _skipped(self, key: BlockKey, args: BlockArgs) -> BlockArgs:
        # Overwriting at the span's end counts what ControlNet and VACE add between blocks once,
        # as part of the residual. Adding the residual at its start would count it twice.
        output, self._held, self._skipping = self._held, None, False
        assert output is not None
        return self._family.write(key, args, output)

    def _remember(self, key: BlockKey, results: BlockArgs) -> None:
        start, self._held = self._held, None
        if start is None:
            raise RuntimeError(INTERFERENCE)
        end = self._family.read(key, results)
        text = None if start.text is None else _change_since(start.text, end.text)
        self._cache.remember(Tokens(_change_since(start.image, end.image), text))


def _kept(tensor: torch.Tensor, cache_device: str) -> torch.Tensor:
    """Copies a tensor to the cache's device, because blocks write to their inputs."""
    device = storage_device(cache_device, tensor)
    return tensor.to(device, copy=True, memory_format=torch.contiguous_format)


def _change_since(kept: torch.Tensor | None, now: torch.Tensor | None) -> torch.Tensor:
    """Returns `now - kept`, written over `kept` to save memory."""
    if kept is None or now is None or kept.shape != now.shape:
        raise RuntimeError(INTERFERENCE)
    kept = kept.to(now.device, now.dtype)
    return torch.sub(now, kept, out=kept)


def _plus(tensor: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    total = residual.to(tensor.device) + tensor
    # Overflows in fp16 are clamped, as FLUX's blocks do after their own additions.
    return total.nan_to_num_() if total.dtype == torch.float16 else total
