"""One rank's share of a call's tokens, and a module's other inputs cut to match."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from ...models.shard_plan import (
    AttentionMask,
    Cut,
    Cuts,
    PerFrame,
    PerToken,
    Positions,
    Ranges,
    Sliced,
)
from ...options import Options
from .collectives import length_of, part


class TokenShare:
    """A rank's tokens: its part of each sequence, such as text and image, in the model's order."""

    def __init__(self, lengths: dict[str, int], rank: int, ranks: int, device: torch.device):
        # If a rank would get nothing, each takes everything.
        self.rank, self.ranks = (rank, ranks) if min(lengths.values()) >= ranks else (0, 1)
        self.lengths, self._device = lengths, device
        self.mask: object = None  # in the model's order of tokens, once a module was given one
        self.mask_cut = AttentionMask()
        # Most inputs are the same for every block. Holding a value keeps its id its own.
        self._known: dict[tuple[int, Cut], tuple[object, object]] = {}

    def own(self, name: str = "img") -> slice:
        return part(self.lengths[name], self.rank, self.ranks)

    def counts(self, *names: str) -> list[int]:
        """Counts each rank's tokens in these sequences, or in all if none is named."""
        return [
            sum(length_of(part(self.lengths[n], rank, self.ranks)) for n in names or self.lengths)
            for rank in range(self.ranks)
        ]

    def take(self, name: str, tokens: torch.Tensor) -> torch.Tensor:
        """Copies this rank's tokens out of a sequence, so that the rest can be freed."""
        return tokens[..., self.own(name), :].clone(memory_format=torch.contiguous_format)

    @cached_property
    def indices(self) -> list[torch.Tensor]:
        """For each rank, where its tokens stand among all."""
        lengths = list(self.lengths.values())
        sequences = torch.arange(sum(lengths), device=self._device).split(lengths)
        return [
            torch.cat([each[part(len(each), rank, self.ranks)] for each in sequences])
            for rank in range(self.ranks)
        ]

    def cut(self, values: Options, cuts: Cuts) -> Options:
        if self.ranks == 1:
            return values
        given = {name: cut for name, cut in cuts.items() if values.get(name) is not None}
        return values | {name: self._cut_once(values[name], cut) for name, cut in given.items()}

    def _cut_once(self, value: object, cut: Cut) -> object:
        if (id(value), cut) not in self._known:
            self._known[id(value), cut] = value, self._cut(value, cut)
        return self._known[id(value), cut][1]

    def _cut(self, value: Any, cut: Cut) -> object:
        match cut:
            case PerToken(axis) if value.shape[axis] > 1:
                return value.index_select(axis, self.indices[self.rank])
            case PerFrame(ndim) if value.ndim == ndim and value.shape[1] > 1:
                # A share need not end with a frame, so each token gets its own entry.
                tokens_a_frame = -(-sum(self.lengths.values()) // value.shape[1])
                return value.index_select(1, self.indices[self.rank] // tokens_a_frame)
            case Positions(of) if isinstance(value, int):
                return self._own_before(value, of)
            case Positions(of):
                return [self._own_before(position, of) for position in value]
            case Ranges():
                return [self._range(cut, *entry) for entry in value]
            case Sliced(function):
                return function(value, self.own())
            case AttentionMask():
                self.mask, self.mask_cut = value, cut
                return None
        return value

    def _own_before(self, position: int, of: str | None) -> int:
        count = 0
        for name in [of] if of else self.lengths:
            own = self.own(name)
            count += min(max(position, own.start), own.stop) - own.start
            position -= self.lengths[name]
        return count

    def _range(self, cut: Ranges, first: int, end: int | None, *rest: object) -> Sequence[object]:
        added = length_of(self.own(cut.after)) if cut.after else 0
        ends = (at and added + self._own_before(at - added, cut.of) for at in (first, end))
        # Newer ComfyUI gives MiniMax H3 a timestep for each token of a range.
        own = self.indices[self.rank]
        return (
            *ends,
            *(
                each[own[(own >= first) & (own < first + len(each))].to(each.device) - first]
                if isinstance(each, torch.Tensor) and each.ndim
                else each
                for each in rest
            ),
        )

    def mask_for(self, query_ranks: slice, dtype: torch.dtype) -> torch.Tensor:
        """Returns the mask for these ranks' queries and all keys, both in rank order."""
        mask = self.mask
        assert isinstance(mask, torch.Tensor)
        if self.mask_cut.of:  # (batch, keys of the first sequence)
            spare = sum(self.lengths.values()) - mask.shape[-1]
            mask = torch.nn.functional.pad(mask, (0, spare))[:, None]
        mask = mask if mask.ndim == 4 else mask.view(-1, 1, *mask.shape[-2:])
        for axis, ranks in ((-2, query_ranks), (-1, slice(None))):
            if mask.shape[axis] > 1:
                mask = mask.index_select(axis, torch.cat(self.indices[ranks]))
        return mask.to(dtype) if mask.is_floating_point() else mask
