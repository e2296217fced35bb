"""The block hooks of one model call: count the blocks, and compute or skip a span of them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map

from ...cache_backends.decision import Decision, Reason, Reduce, SpanCache, Tokens, storage_device
from .families.base import BlockArgs, BlockKey, Family

Hook = Callable[[BlockArgs, dict[str, Any]], BlockArgs]
INTERFERENCE = (
    "Another node changes the number of tokens, or leaves out blocks, inside the model. "
    "A block cache cannot work with it: remove one of the two."
)


@dataclass(frozen=True)
class Span:
    """Blocks `first` to `last`, and the cache that may stand in for them."""

    first: int
    last: int
    cache_for: Callable[[Hashable], SpanCache]  # from the shapes of the first block's tokens
    cache_device: str
    # What the cache decides on. Without it: what the blocks before the span added.
    signal: Callable[[BlockArgs], torch.Tensor] | None = None
    reduce: Reduce | None = None


class Verdict(NamedTuple):
    """What became of a call. The counts are None where the blocks cannot be seen."""

    decision: Decision
    blocks_run: int | None = None
    blocks_total: int | None = None


class BlockPass:
    _cache: SpanCache  # from the first block on

    def __init__(self, family: Family, span: Span | Reason, step: int) -> None:
        """`span` may be the reason why there is none."""
        self.keys = family.block_keys()
        self.hooks_called = 0
        self.blocks_run = 0
        self.decision = Decision(span if isinstance(span, Reason) else Reason.HOOKS_NOT_CALLED)
        self._family = family
        self._span = span if isinstance(span, Span) else None
        self._step = step
        self._skipping = False
        self._model_input: torch.Tensor | None = None
        self._held: Tokens | None = None  # the span's input, or its output when skipping

    def hooks(self, others: dict[BlockKey, Hook]) -> dict[BlockKey, Hook]:
        """Ours, each around whatever holds the block's one slot."""
        return others | {
            key: partial(self._hook, index, key, others.get(key))
            for index, key in enumerate(self.keys)
        }

    def hooked(self, options: dict[str, Any]) -> dict[str, Any]:
        replacements = options.get("patches_replace", {})
        hooks = self.hooks(replacements.get("dit", {}))
        return {**options, "patches_replace": {**replacements, "dit": hooks}}

    def verdict(self, keywords: dict[str, Any]) -> Verdict:
        if self._held is not None:  # the span began and never ended
            raise RuntimeError(INTERFERENCE)
        unhooked = self._family.unhooked_blocks(keywords)
        ran = self.blocks_run + unhooked if self.hooks_called else None
        return Verdict(self.decision, ran, len(self.keys) + unhooked)

    def _hook(
        self, index: int, key: BlockKey, inner: Hook | None, args: BlockArgs, extra: dict[str, Any]
    ) -> BlockArgs:
        self.hooks_called += 1
        span = self._span
        if span is not None and index in (0, span.first):
            args = self._enter(span, index, key, args)
        if span is not None and self._skipping:
            return self._skipped(key, args) if index == span.last else args
        block = partial(self._counted, extra["original_block"])
        results = block(args) if inner is None else inner(args, {**extra, "original_block": block})
        if span is not None and index == span.last:
            self._remember(key, results)
        return results

    def _counted(self, block: Callable[[BlockArgs], BlockArgs], args: BlockArgs) -> BlockArgs:
        self.blocks_run += 1
        return block(args)

    def _enter(self, span: Span, index: int, key: BlockKey, args: BlockArgs) -> BlockArgs:
        tokens = self._family.read(key, args)
        if index == 0:
            self._cache = span.cache_for(tuple(part.shape for part in tokens if part is not None))
        if index < span.first:
            self._model_input = _kept(tokens.image, span.cache_device)
            return args
        probe = self._probe(span, args, tokens.image)  # raises if block 0 was left out
        self.decision = self._cache.decide(probe, self._step, span.reduce)
        self._skipping = self.decision.reuse
        text_is_read = span.last < len(self.keys) - 1 or self._family.text_is_output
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
            return span.signal(args)
        start, self._model_input = self._model_input, None
        return _change_since(start, image)

    def _skipped(self, key: BlockKey, args: BlockArgs) -> BlockArgs:
        # Overwriting at the span's end counts what ControlNet and VACE add between blocks once,
        # as part of the residual. Adding the residual at its start would count it twice.
        output: Any = self._held
        self._held, self._skipping = None, False
        return self._family.write(key, args, output)

    def _remember(self, key: BlockKey, results: BlockArgs) -> None:
        start, self._held = self._held, None
        if start is None:
            raise RuntimeError(INTERFERENCE)
        end = self._family.read(key, results)
        text = None if start.text is None else _change_since(start.text, end.text)
        self._cache.remember(Tokens(_change_since(start.image, end.image), text))


def _kept(tensor: torch.Tensor, cache_device: str) -> torch.Tensor:
    """A copy, because blocks write to their inputs."""
    device = storage_device(cache_device, tensor)
    return tensor.to(device, copy=True, memory_format=torch.contiguous_format)


def _change_since(kept: Any, now: Any) -> torch.Tensor:
    """`now - kept`, written over `kept`."""
    if kept is None or kept.shape != now.shape:
        raise RuntimeError(INTERFERENCE)
    kept = kept.to(now.device, now.dtype)
    return torch.sub(now, kept, out=kept)


def _plus(tensor: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    total = residual.to(tensor.device) + tensor
    # As FLUX's blocks do after their own additions.
    return total.nan_to_num_() if total.dtype == torch.float16 else total
