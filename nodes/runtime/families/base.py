"""What the runtime needs to know about a kind of model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ....cache_backends.coefficients import Signal
from ....cache_backends.decision import Tokens

if TYPE_CHECKING:
    from .sharding import Sharding

BlockKey = tuple[str, int]
BlockArgs = dict[str, Any]


@dataclass(frozen=True)
class ModelInputs:
    """What a model call shows of the job, beyond the network's shape."""

    latent_shape: tuple[int, ...]
    keywords: frozenset[str]
    whole_schedule: bool
    file_name: str


class Family(ABC):
    """One model call's view of a network's blocks."""

    name: str
    default_signal: Signal
    sharding: "type[Sharding]"

    def __init__(self, network: Any) -> None:
        self.network = network

    @staticmethod
    @abstractmethod
    def matches(network: Any) -> bool: ...

    @abstractmethod
    def block_keys(self) -> list[BlockKey]:
        """The `patches_replace` keys, in the order in which the blocks run."""

    def unhooked_blocks(self, keywords: dict[str, Any]) -> int:
        """How many further blocks a call runs that no hook can skip."""
        return 0

    def read(self, key: BlockKey, state: BlockArgs) -> Tokens:
        """The hidden state in a block's arguments or results."""
        return Tokens(state["img"])

    def write(self, key: BlockKey, args: BlockArgs, tokens: Tokens) -> BlockArgs:
        """A block's results that hold `tokens`; a missing text is taken from `args`."""
        return {"img": tokens.image}

    @abstractmethod
    def signal(self, kind: Signal, args: BlockArgs, timestep: torch.Tensor) -> torch.Tensor:
        """TeaCache's signal, from the first block's arguments, as a tensor of its own."""

    @abstractmethod
    def published_polynomial(self, inputs: ModelInputs) -> str | None:
        """The name of the polynomial that was fitted on this very model, if there is one."""

    def corrected_polynomial(self, name: str, inputs: ModelInputs) -> str:
        """`name`, unless it is known to ruin this job."""
        return name
