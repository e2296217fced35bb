"""How a family's model call is divided among ranks, as data. parallel/worker carries it out.

A cut's `of` names the one sequence that its input counts in. Without it, that is all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class PerToken:
    """An input with an entry for each token along `axis`, or one for all. A rank gets its own."""

    axis: int = 1


@dataclass(frozen=True)
class PerFrame:
    """An input that, when it has `ndim` axes, may have an entry for each frame along axis 1."""

    ndim: int


@dataclass(frozen=True)
class Positions:
    """An input that is a token's index, or a list of them."""

    of: str | None = None


@dataclass(frozen=True)
class Ranges:
    """An input that is a list of ranges, each (first token, end, anything else)."""

    of: str | None = None
    after: str | None = None  # a sequence whose length, on this rank, the model has added to them


@dataclass(frozen=True)
class AttentionMask:
    """A mask, which is withheld from the module and applied where a rank has all the keys."""

    of: str | None = None
    # For a mask that is no tensor: attention from q, k, v, heads, mask and transformer_options.
    attend: Callable[..., torch.Tensor] | None = None


@dataclass(frozen=True)
class Sliced:
    """An input of the model's own kind, which `function` cuts to a slice of the one sequence."""

    function: Callable[[Any, slice], object]


Cut = PerToken | PerFrame | Positions | Ranges | AttentionMask | Sliced
Cuts = dict[str, Cut]  # by parameter


@dataclass(frozen=True)
class ByFrame:
    """A module that takes tokens as `x`, and pairs each frame with its own audio or face."""

    inputs: tuple[str, ...]  # those with entries for each frame, along axis 1
    entries: int = 1  # how many entries each frame has
    length: str | None = None  # the parameter that counts the frames' tokens, if others follow


@dataclass(frozen=True)
class LayerPair:
    """An attention or an MLP under tensor parallelism. Its layers are named from its own module.

    A rank keeps some of the `first` layers' outputs, and the matching inputs of the `second`.
    """

    first: tuple[str, ...]
    second: tuple[str, ...]
    heads: tuple[str, ...] = ()  # attributes that count heads. An MLP has none
    widths: tuple[str, ...] = ()  # other attributes that shrink with them
    norms: tuple[str, ...] = ()  # RMS norms over all heads at once
    # By layer, the widths of what it holds side by side, where they are not all the second's.
    fused: Callable[[Any], dict[str, list[int]]] | None = None
    # By parameter, what cuts an input to a slice of so many heads.
    head_inputs: dict[str, Callable[[Any, slice, int], object]] = field(default_factory=dict)


@dataclass(frozen=True)
class ShardPlan:
    """Says how to divide a model. Modules are named by path, with `*` for any one index."""

    # The first block's hook arguments that hold tokens, in the order in which attention joins
    # them. Each is shared out by itself. "img" is the last, and becomes the output.
    sequences: tuple[str, ...]
    inputs: dict[str, Cuts]  # by module, what else must be cut to a rank's tokens
    attention: tuple[str, ...]  # the modules in which attention spans all tokens
    gather_after: tuple[str, ...] = ()  # the output heads. Without any: the last block
    # Modules in which a short sequence that every rank holds attends to all tokens.
    attention_from_whole: tuple[str, ...] = ()
    by_frame: dict[str, ByFrame] = field(default_factory=dict)
    # Modules before the first block that are worth sharing out, each by itself. They take `x`.
    refiners: dict[str, Cuts] = field(default_factory=dict)
    signal_inputs: Cuts = field(default_factory=dict)  # hook arguments that TeaCache reads
    option_inputs: Cuts = field(default_factory=dict)  # transformer_options that blocks read
    layer_pairs: dict[str, LayerPair] = field(default_factory=dict)
    whole_sequence_options: tuple[str, ...] = ()  # they need all tokens in one process
