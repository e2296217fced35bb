"""How each family divides one model call among ranks, through its block hooks and module hooks.

Tokens are shared out before the first block, and gathered after the output head.
"""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from comfy.ldm.wan.model import repeat_e

if TYPE_CHECKING:
    from ..parallel.shards import Shards
    from .base import BlockArgs, Family

OVERRIDE = "optimized_attention_override"


class Sharding(ABC):
    """A cache's hooks go between `outside` and `inside`: they see shards, and whole timesteps."""

    length: int  # of the tokens that the head returns

    def __init__(self, family: "Family", shards: "Shards", control: Any, hooks: ExitStack) -> None:
        self.network, self.shards, self.control, self.hooks = family.network, shards, control, hooks
        self._keys = family.block_keys()

    def outside(self, options: dict[str, Any]) -> dict[str, Any]:
        hooks, first = options["patches_replace"]["dit"], self._keys[0]
        inner = hooks[first]
        hooks[first] = lambda args, extra: inner({**args, **self.share_out(args)}, extra)
        return options

    def inside(self, options: dict[str, Any]) -> dict[str, Any]:
        def run_block(args: "BlockArgs", extra: dict[str, Any]) -> Any:
            return extra["original_block"]({**args, **self.block_inputs(args)})

        return {**options, "patches_replace": {"dit": dict.fromkeys(self._keys, run_block)}}

    def gather_after(self, head: torch.nn.Module) -> None:
        def gather(module: Any, inputs: Any, tokens: torch.Tensor) -> torch.Tensor:
            return self.shards.gather(tokens, self.length)

        self.hooks.enter_context(head.register_forward_hook(gather))

    @abstractmethod
    def share_out(self, args: "BlockArgs") -> "BlockArgs":
        """The first block's tokens for this rank."""

    @abstractmethod
    def block_inputs(self, args: "BlockArgs") -> "BlockArgs":
        """What else every block needs cut to this rank's tokens."""


class FluxSharding(Sharding):
    """Text and image are shared out apart, so that each rank holds its text, then its image."""

    def share_out(self, args: "BlockArgs") -> "BlockArgs":
        shards, image = self.shards, args["img"]
        text_length, self.length = args["txt"].shape[1], image.shape[1]
        shards.split(text_length, self.length)
        text_ids, image_ids = torch.arange(text_length + self.length, device=image.device).split(
            [text_length, self.length]
        )
        ids = [
            torch.cat(
                [
                    text_ids[shards.part(text_length, rank)],
                    image_ids[shards.part(self.length, rank)],
                ]
            )
            for rank in range(shards.count)
        ]
        self._positions = args["pe"][:, :, ids[shards.rank]]
        # Ulysses lines up the ranks' tokens one rank after another.
        self._mask, order = args["attn_mask"], torch.cat(ids)
        for axis in (-2, -1) if self._mask is not None else ():
            if self._mask.shape[axis] > 1:
                self._mask = self._mask.index_select(axis, order)
        for residuals in (self.control or {}).values():  # these may end before reference images
            part = shards.part(self.length)
            residuals[:] = [r if r is None else r[:, part].to(image.device) for r in residuals]
        self.gather_after(self.network.final_layer)
        return {"img": shards.take(image), "txt": shards.take(args["txt"])}

    def block_inputs(self, args: "BlockArgs") -> "BlockArgs":
        options = {**args["transformer_options"], OVERRIDE: self.shards.attend}
        return {"pe": self._positions, "attn_mask": self._mask, "transformer_options": options}


class WanSharding(Sharding):
    def share_out(self, args: "BlockArgs") -> "BlockArgs":
        network, tokens = self.network, args["img"]
        self.length = tokens.shape[1]
        self.shards.split(self.length)
        self._positions = self.shards.take(args["pe"])
        self._time = self._per_token(args["vec"]) if args["vec"].ndim == 4 else args["vec"]
        vace_blocks = list(getattr(network, "vace_blocks", ()))
        for block in [*network.blocks, *vace_blocks]:  # cross-attention stays local
            self._before(block.self_attn, self._self_attention)
        for index, block in enumerate(vace_blocks):  # these bypass the block hooks
            self._before(block, partial(self._vace_inputs, index))
        self._before(network.head, self._head_inputs)
        self.gather_after(network.head)
        return {"img": self.shards.take(tokens)}

    def block_inputs(self, args: "BlockArgs") -> "BlockArgs":
        return {"pe": self._positions, "vec": self._time}

    def _per_token(self, time: torch.Tensor) -> torch.Tensor:
        """Wan 2.2 5B has a timestep for each frame, and a shard need not end with a frame."""
        if time.shape[1] == 1:
            return time
        frames = torch.arange(time.shape[1], device=time.device)[None]
        frame_of_token = repeat_e(frames, frames.new_empty(0, self.length))
        return time[:, self.shards.take(frame_of_token)[0]]

    def _before(self, module: torch.nn.Module, change: Any) -> None:
        hook = module.register_forward_pre_hook(
            lambda _, args, kwargs: change(args, kwargs), with_kwargs=True
        )
        self.hooks.enter_context(hook)

    def _self_attention(self, args: Any, kwargs: Any) -> Any:
        options = {**kwargs["transformer_options"], OVERRIDE: self.shards.attend}
        return args, {**kwargs, "transformer_options": options}

    def _vace_inputs(self, index: int, args: Any, kwargs: Any) -> Any:
        if index == 0:
            args, kwargs = (
                (self.shards.take(args[0]),),
                {**kwargs, "x": self.shards.take(kwargs["x"])},
            )
        return args, {**kwargs, "freqs": self._positions, "e": self._time}

    def _head_inputs(self, args: Any, kwargs: Any) -> Any:
        tokens, time = args
        return (tokens, self._per_token(time) if time.ndim == 3 else time), kwargs
