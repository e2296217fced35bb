"""Carries out a family's shard plan, on a twin of its network."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from ...blocks.compiling import Compile, with_compiled_blocks
from ...models.family import SINGLE, BlockArgs, BlockKey, Family
from ...models.shard_plan import ByFrame, Cuts, ShardPlan
from ...models.twins import named_arguments, with_twins
from ...options import Options
from ..messages import Control
from ..weights.replicated import ReplicatedWeights
from .collectives import length_of
from .exchange import Attention, Exchange
from .tokens import TokenShare

OPTIONS, OVERRIDE = "transformer_options", "optimized_attention_override"
ATTEND, ATTEND_FROM_WHOLE = "slipstream_attend", "slipstream_attend_from_whole"


class ShardedCall:
    """One model call, whose tokens are shared out before the first block and gathered later."""

    share: TokenShare

    def __init__(
        self, family: Family, plan: ShardPlan, exchange: Exchange, weights: ReplicatedWeights
    ) -> None:
        self._family, self._plan, self.exchange, self._weights = family, plan, exchange, weights
        self._control: Control | None = None
        self._backend: Attention | None = None
        self.attentions = self.tokens = 0

    def options(self, options: Options, control: Control | None) -> Options:
        """Adds our attention to the options, and keeps `control` to cut once tokens are known."""
        self._control, self._backend = control, options.get(OVERRIDE)
        return {**options, ATTEND: self._attend, ATTEND_FROM_WHOLE: self._attend_from_whole}

    def divide(self, sequences: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        layout, device = self.exchange.groups.layout, sequences["img"].device
        lengths = {name: tokens.shape[-2] for name, tokens in sequences.items()}
        ranks = layout.ulysses * layout.ring
        self.share = TokenShare(lengths, self.exchange.rank % ranks, ranks, device)
        return {name: self.share.take(name, tokens) for name, tokens in sequences.items()}

    def gather(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.exchange.gather(tokens, self.share.counts("img"))

    def share_out(self, args: BlockArgs) -> BlockArgs:
        image, *audio = args["img"] if isinstance(args["img"], tuple) else [args["img"]]
        own = self.divide({name: args[name] for name in self._plan.sequences} | {"img": image})
        self.tokens = self.share.counts()[self.share.rank] * image[..., 0, 0].numel()
        kind, index = list(self._family.blocks)[-1]
        after_all = None if self._plan.gather_after else ("output" if kind == SINGLE else "input")
        for name, residuals in (self._control or {}).items():  # they may end before references
            for at, residual in enumerate(residuals):
                tokens = slice(None) if (name, at) == (after_all, index) else self.share.own()
                residuals[at] = None if residual is None else residual[:, tokens].to(image.device)
        return {**args, **own, "img": (own["img"], *audio) if audio else own["img"]}

    def expect(self, key: BlockKey | None) -> None:
        self._weights.expect(self._family.blocks[key] if key else None)

    def for_signal(self, args: BlockArgs) -> BlockArgs:
        return self.share.cut(args, self._plan.signal_inputs)

    def collect(self, results: BlockArgs) -> BlockArgs:
        if self._plan.gather_after:
            return results
        tokens, *audio = results["img"] if isinstance(results["img"], tuple) else [results["img"]]
        text = tokens.shape[-2] - length_of(self.share.own())  # the model cuts that off next
        whole = self.gather(tokens[..., text:, :])
        whole = torch.cat([tokens[..., :text, :], whole], -2) if text else whole
        return {**results, "img": (whole, *audio) if audio else whole}

    def reduce(self, sums: torch.Tensor) -> torch.Tensor:
        return self.exchange.reduce(sums)

    @torch.compiler.disable
    def _attend(self, local: Attention, *args: object, **kwargs: object) -> torch.Tensor:
        self.attentions += 1
        return self._attention(partial(self.exchange.attend, self.share), local, *args, **kwargs)

    @torch.compiler.disable
    def _attend_from_whole(self, local: Attention, *args: object, **kwargs: object) -> torch.Tensor:
        def across(_: Attention, __: Options, *qkv: torch.Tensor) -> torch.Tensor:
            return self.exchange.attend_from_whole(*qkv)

        return self._attention(across, local, *args, **kwargs)

    def _attention(
        self, across: Attention, local: Attention, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """Adapts the arguments of ComfyUI's `optimized_attention_override` to `across`."""
        local = partial(self._backend, local) if self._backend else local
        if self.share.ranks == 1:
            return local(*args, **kwargs)
        options = dict(zip(("q", "k", "v", "heads", "mask"), args, strict=False)) | kwargs
        heads, heads_first = options.pop("heads"), options.pop("skip_reshape", False)
        if options.get("mask") is not None or options.get("skip_output_reshape"):
            raise RuntimeError(
                "This model's attention has changed in a way that needs a newer Slipstream."
            )
        qkv = [options.pop(name) for name in "qkv"]
        qkv = [t.transpose(1, 2) if heads_first else t.unflatten(2, (heads, -1)) for t in qkv]
        return across(local, options, *qkv).flatten(2)


class ShardedNetwork:
    """One run's twin of a network. Its modules lead to the current call."""

    call: ShardedCall

    def __init__(self, family: Family, plan: ShardPlan, compile_one: Compile | None) -> None:
        self._plan, network = plan, family.network

        def wrap(path: str, forward: Callable[..., object], *args: object) -> None:
            nonlocal network
            network = with_twins(network, path, lambda module: partial(forward, *args, module))

        # Inner modules are wrapped first, because each forward keeps the module it was made for.
        for path, frames in plan.by_frame.items():
            wrap(path, self._by_frame, frames)
        for path in plan.attention:
            wrap(path, _with_override, ATTEND)
        for path in plan.attention_from_whole:
            wrap(path, _with_override, ATTEND_FROM_WHOLE)
        if compile_one:
            network = with_compiled_blocks(type(family)(network), compile_one)
        for path, cuts in plan.inputs.items():
            wrap(path, self._with_own_inputs, cuts)
        for path, cuts in plan.refiners.items():
            wrap(path, self._refine, cuts)
        for path in plan.gather_after:
            wrap(path, self._gather_after)
        self.network = network

    def _with_own_inputs(
        self, cuts: Cuts, module: Module, /, *args: object, **kwargs: object
    ) -> torch.Tensor:
        given = self.call.share.cut(named_arguments(module, args, kwargs), cuts)
        if self._plan.option_inputs:
            given[OPTIONS] = self.call.share.cut(given[OPTIONS], self._plan.option_inputs)
        return module.forward(**given)

    def _gather_after(self, module: Module, /, *args: object, **kwargs: object) -> torch.Tensor:
        return self.call.gather(module.forward(*args, **kwargs))

    def _refine(
        self, cuts: Cuts, module: Module, /, *args: object, **kwargs: object
    ) -> torch.Tensor:
        given = named_arguments(module, args, kwargs)
        given["x"] = self.call.divide({"img": given["x"]})["img"]
        return self.call.gather(self._with_own_inputs(cuts, module, **given))

    @torch.compiler.disable
    def _by_frame(
        self, frames: ByFrame, module: Module, /, *args: object, **kwargs: object
    ) -> torch.Tensor:
        """Pads this rank's tokens to whole frames, which the module treats token by token."""
        given, share = named_arguments(module, args, kwargs), self.call.share
        if share.ranks == 1:
            return module.forward(**given)
        tokens, own = given["x"], share.own()
        length = given[frames.length] if frames.length else share.lengths["img"]
        size = length // (given[frames.inputs[0]].shape[1] // frames.entries)
        start, count = min(own.start, length - 1), max(0, min(own.stop, length) - own.start)
        first, end = start // size, -(-(start + max(count, 1)) // size)
        before, total = start - first * size, (end - first) * size
        padding = (0, 0, before, total - before - count)
        given["x"] = torch.nn.functional.pad(tokens[:, :count], padding)
        for name in frames.inputs:
            if given[name] is not None:
                given[name] = given[name][:, first * frames.entries : end * frames.entries]
        result = module.forward(**given | ({frames.length: total} if frames.length else {}))
        return torch.cat([result[:, before : before + count], tokens[:, count:]], 1)


def _with_override(key: str, module: Module, /, *args: object, **kwargs: Any) -> object:
    """Runs a module with the attention `options[key]`. Being stateless, it compiles only once."""
    options = kwargs[OPTIONS]
    return module.forward(*args, **{**kwargs, OPTIONS: {**options, OVERRIDE: options[key]}})
