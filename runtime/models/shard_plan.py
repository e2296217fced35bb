"""How a family's model call is divided among ranks, as data. parallel/worker carries it out."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PerToken:
    """An input with an entry for each token, along `axis`. A rank gets its own tokens'."""

    axis: int = 1


@dataclass(frozen=True)
class PerFrame:
    """An input that, when it has `ndim` axes, may have an entry for each frame along axis 1."""

    ndim: int


@dataclass(frozen=True)
class AttentionMask:
    """A mask over all tokens, which follows them into the order in which ranks line them up."""


Cut = PerToken | PerFrame | AttentionMask


@dataclass(frozen=True)
class ShardPlan:
    """Modules are named by their path in the network, with `*` for any one index."""

    covers: str  # the models that it serves, in a user's words
    # The first block's hook arguments that hold tokens, in the order in which attention joins
    # them. Each is shared out by itself. "img" is the one that becomes the output.
    sequences: tuple[str, ...]
    # By module and parameter, what else must be cut to a rank's tokens.
    inputs: dict[str, dict[str, Cut]]
    attention: tuple[str, ...]  # the modules in which attention spans all tokens
    gather_after: str  # the output head
    # Options and reference methods that need all tokens in one process.
    whole_sequence_options: tuple[str, ...] = ()
    whole_sequence_reference_methods: tuple[str, ...] = ()
    mask_keyword: str | None = None  # the model's, for an attention mask
