"""What the runtime needs to know about a kind of model."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from ....cache_backends.coefficients import Signal
from ....cache_backends.decision import Tokens

if TYPE_CHECKING:
    from .sharding import Sharding

BlockKey = tuple[str, int]
BlockArgs = dict[str, Any]
DOUBLE, SINGLE = "double_block", "single_block"


@dataclass(frozen=True)
class ModelInputs:
    """What a model call shows of the job, beyond the network's shape."""

    latent_shape: tuple[int, ...]
    keywords: frozenset[str]
    whole_schedule: bool
    file_name: str


class Family:
    """A view of a network's blocks. As it stands, they change one stream of tokens."""

    name: str
    # Exact classes under comfy.ldm, as text, so that a ComfyUI without one of them still loads.
    classes: ClassVar[tuple[str, ...]] = ()
    # Each list of blocks in running order: its kind in the hook keys, and its attribute.
    stacks: dict[str, str]
    # Only where the block loop has no hooks: for each kind, the block's parameter behind each
    # hook argument. "img" and "txt" stand in the order in which the block returns them.
    parameters: dict[str, dict[str, str]] | None = None
    text_is_output = False  # whether anything reads the second stream after the last block
    default_signal = Signal.BLOCK_INPUT
    sharding: "type[Sharding] | None" = None

    def __init__(self, network: Any) -> None:
        self.network = network

    @classmethod
    def matches(cls, network: Any) -> bool:
        path = f"{type(network).__module__}.{type(network).__name__}"
        return path.removeprefix("comfy.ldm.") in cls.classes

    @cached_property
    def blocks(self) -> dict[BlockKey, Any]:
        """By `patches_replace` key, in the order in which they run."""
        return {
            (kind, index): block
            for kind, attribute in self.stacks.items()
            for index, block in enumerate(getattr(self.network, attribute))
            if self.runs(kind, index)
        }

    def runs(self, kind: str, index: int) -> bool:
        return True

    def block_keys(self) -> list[BlockKey]:
        return list(self.blocks)

    @property
    def first_block(self) -> Any:
        return next(iter(self.blocks.values()))

    def unhooked_blocks(self, keywords: dict[str, Any]) -> int:
        """How many further blocks a call runs that no hook can skip."""
        return 0

    def read(self, key: BlockKey, state: BlockArgs) -> Tokens:
        """The hidden state in a block's arguments or results."""
        return Tokens(state["img"])

    def write(self, key: BlockKey, args: BlockArgs, tokens: Tokens) -> BlockArgs:
        """A block's results that hold `tokens`; a missing text is taken from `args`."""
        return {"img": tokens.image}

    def signal(self, kind: Signal, args: BlockArgs, timestep: torch.Tensor) -> torch.Tensor:
        """TeaCache's signal, from the first block's arguments, as a tensor of its own."""
        return self.read(self.block_keys()[0], args).image.clone()

    def published_polynomial(self, inputs: ModelInputs) -> str | None:
        """The name of the polynomial that was fitted on this very model, if there is one."""
        return None

    def corrected_polynomial(self, name: str, inputs: ModelInputs) -> str:
        """`name`, unless it is known to ruin this job."""
        return name


class ImageAndText(Family):
    """Double blocks change image and text apart. Any single blocks then change both, joined."""

    text_first = True
    _lengths = (0, 0)  # in the joined order, as the last double block had them

    def read(self, key: BlockKey, state: BlockArgs) -> Tokens:
        if key[0] == SINGLE:
            return Tokens(*self._ordered(*state["img"].split(self._lengths, dim=1)))
        if state.get("txt") is not None:  # SD3's last block returns none
            self._lengths = self._ordered(state["img"].shape[1], state["txt"].shape[1])
        return Tokens(state["img"], state.get("txt"))

    def write(self, key: BlockKey, args: BlockArgs, tokens: Tokens) -> BlockArgs:
        text = self.read(key, args).text if tokens.text is None else tokens.text
        if key[0] == SINGLE:
            return {"img": torch.cat(self._ordered(tokens.image, text), dim=1)}
        return {"img": tokens.image, "txt": text}

    def _ordered(self, one: Any, other: Any) -> tuple[Any, Any]:
        """From (image, text) to the joined order, or back."""
        return (other, one) if self.text_first else (one, other)
