"""What the runtime needs to know about a kind of model."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, ClassVar, TypeVar

import torch
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from ...cache_backends.coefficients import Signal
from ...cache_backends.decision import Tokens
from ..options import Options
from .shard_plan import ShardPlan
from .twins import twin, uncompiled

BlockKey = tuple[str, int]
BlockArgs = dict[str, Any]  # what a block hook takes and gives
Network = Any  # one of the classes under comfy.ldm, which share no interface
Part = TypeVar("Part")
DOUBLE, SINGLE = "double_block", "single_block"


@dataclass(frozen=True)
class ModelInputs:
    """What a model call shows of the job, beyond the network's shape."""

    latent_shape: tuple[int, ...]
    keywords: frozenset[str]
    whole_schedule: bool
    file_name: str


class Family:
    """A view of a network's blocks. This base class serves blocks with one stream of tokens."""

    name: str
    # Exact classes under comfy.ldm, as text, so that a ComfyUI without one of them still loads.
    classes: ClassVar[tuple[str, ...]] = ()
    # Each list of blocks in running order: its kind in the hook keys, and its attribute.
    stacks: dict[str, str]
    # Only where the block loop has no hooks: for each kind, the block's parameter behind each
    # hook argument. "img" and "txt" stand in the order in which the block returns them.
    parameters: dict[str, dict[str, str]] | None = None
    heads_at = "network.num_heads"  # the attribute, seen from this class, that counts the heads
    text_is_output = False  # whether anything reads the second stream after the last block
    default_signal = Signal.BLOCK_INPUT
    cost_of_hooks: str | None = None  # a note for the user, if block hooks alone slow the model
    # The conditioning's latents that the model appends to its tokens.
    latents_as_tokens: tuple[str, ...] = ("reference_latents",)
    shard_plan: ShardPlan | None = None  # without one, the Sequence-Parallel Loader refuses it
    # The network's method that its DIFFUSION_MODEL wrappers lead to, and those around it.
    inner_forward = "_forward"
    other_forwards = ("forward", "forward_orig")

    def __init__(self, network: Network) -> None:
        self.network = network

    @classmethod
    def matches(cls, network: Network) -> bool:
        path = f"{type(network).__module__}.{type(network).__name__}"
        return path.removeprefix("comfy.ldm.") in cls.classes

    @cached_property
    def blocks(self) -> dict[BlockKey, Module]:
        """The blocks by their key in `patches_replace`, in the order in which they run."""
        return {
            (kind, index): block
            for kind, attribute in self.stacks.items()
            for index, block in enumerate(getattr(self.network, attribute))
            if self.runs(kind, index)
        }

    def runs(self, kind: str, index: int) -> bool:
        return True

    @property
    def first_block(self) -> Network:
        return next(iter(self.blocks.values()))

    @property
    def width(self) -> int:
        """The hidden state's width, taken as the input size that most of a block's weights have."""
        weights: Counter[int] = Counter()
        for layer in self.first_block.modules():
            if hasattr(layer, "in_features"):
                weights[layer.in_features] += layer.in_features * layer.out_features
        return max(weights, key=weights.__getitem__, default=0)

    @property
    def attention_heads(self) -> int:
        return int(attrgetter(self.heads_at)(self))

    @property
    def patch_area(self) -> int:
        """How many of a latent's positions make a token."""
        patch = getattr(self.network, "patch_size", 1)
        return patch**2 if isinstance(patch, int) else math.prod(patch)

    def token_count(self, latent_shapes: Sequence[Sequence[int]], cond: Options) -> int:
        """Estimates the number of tokens of one sample under one conditioning."""
        extras = tree_leaves([cond.get(name) for name in self.latents_as_tokens])
        shapes = [*latent_shapes, *(extra.shape for extra in extras if torch.is_tensor(extra))]
        text = 0 if cond.get("cross_attn") is None else cond["cross_attn"].shape[1]
        return sum(math.prod(shape[2:]) for shape in shapes) // self.patch_area + text

    def with_blocks(self, blocks: dict[BlockKey, Module]) -> Module:
        """Returns a twin of the network that runs `blocks` in the place of its own."""
        stacks = {
            attribute: twin(
                getattr(self.network, attribute),
                {str(index): block for (of, index), block in blocks.items() if of == kind},
            )
            for kind, attribute in self.stacks.items()
        }
        return twin(self.network, stacks)

    def with_forwards(self, forward: Callable[..., object]) -> Module:
        """Returns a twin whose loop calls `forward(key, block, *args, **kwargs)` for each block."""
        stand_ins = {
            key: twin(
                uncompiled(block),
                forward=partial(forward, key, block),
                # The block's own module hooks fire when it really runs.
                _forward_hooks={},
                _forward_pre_hooks={},
            )
            for key, block in self.blocks.items()
        }
        return self.with_blocks(stand_ins)

    def unhooked_blocks(self, keywords: Options) -> int:
        """Counts the further blocks that a call runs and that no hook can skip."""
        return 0

    def read(self, key: BlockKey, state: BlockArgs) -> Tokens:
        """Returns the hidden state that a block's arguments or results hold."""
        return Tokens(state["img"])

    def write(self, key: BlockKey, args: BlockArgs, tokens: Tokens) -> BlockArgs:
        """Packs `tokens` as a block's results. A missing text is taken from `args`."""
        return {"img": tokens.image}

    def signal(self, kind: Signal, args: BlockArgs, timestep: torch.Tensor) -> torch.Tensor:
        """Computes TeaCache's signal from the first block's arguments, as a new tensor."""
        return self.read(next(iter(self.blocks)), args).image.clone()

    def published_polynomial(self, inputs: ModelInputs) -> str | None:
        """Names the TeaCache polynomial that was fitted on this very model, if there is one."""
        return None

    def corrected_polynomial(self, name: str, inputs: ModelInputs) -> str:
        """Returns the polynomial `name`, or a better one where it is known to ruin this job."""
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
            assert text is not None
            return {"img": torch.cat(self._ordered(tokens.image, text), dim=1)}
        return {"img": tokens.image, "txt": text}

    def _ordered(self, one: Part, other: Part) -> tuple[Part, Part]:
        """Reorders (image, text) to the order in which single blocks join them, or back."""
        return (other, one) if self.text_first else (one, other)
