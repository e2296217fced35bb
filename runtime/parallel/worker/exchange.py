"""One rank's exchanges with the others during a model call, and the time that they take."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from ...devices import Clock
from ...options import Options
from ..layout import Layout
from . import attention
from .collectives import all_gather
from .groups import Groups
from .tokens import TokenShare

Attention = Callable[..., torch.Tensor]  # one of ComfyUI's back ends


class Exchange:
    def __init__(self, groups: Groups, clock: Clock) -> None:
        self.groups, self._clock = groups, clock
        self.rank = dist.get_rank(groups.lane) if groups.lane else 0
        self._timed: list[tuple[int, object, object]] = []
        self._mask: torch.Tensor | None = None  # a call has one, for every block

    def gather(self, tokens: torch.Tensor, counts: list[int]) -> torch.Tensor:
        """Joins every rank's tokens in rank order. `counts` says how many each has."""
        if len(counts) == 1:
            return tokens
        return self._all(tokens.movedim(-2, 0), counts).movedim(0, -2).contiguous()

    def reduce(self, sums: torch.Tensor) -> torch.Tensor:
        """Sums over the ranks in double precision and in rank order, so that all decide alike."""
        return self._stacked(sums.cpu().double()).sum(0)

    def _stacked(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._all(tensor[None], [1] * self.groups.layout.lane_size)

    def _all(self, tensor: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        if self.groups.lane is None:
            return tensor
        with self.timing():
            return all_gather(self.groups.lane, tensor, lengths)()

    def attend(
        self, share: TokenShare, local: Attention, options: Options, *qkv: torch.Tensor
    ) -> torch.Tensor:
        """Computes self-attention over every rank's tokens, with the back end `local`."""
        groups = self.groups

        def kernel(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
            flat = local(*heads_first, q.shape[2], skip_reshape=True, **options)
            return flat.unflatten(2, q.shape[2:])

        def with_the_models_mask(*qkv: torch.Tensor) -> torch.Tensor:
            assert share.mask_cut.attend is not None
            heads = qkv[0].shape[2]
            flat = share.mask_cut.attend(*(t.flatten(2) for t in qkv), heads, share.mask)
            return flat.unflatten(2, (heads, -1))

        chosen: attention.Kernel = kernel
        if isinstance(share.mask, torch.Tensor):
            if self._mask is None:
                first = self.rank - self.rank % groups.layout.ulysses
                near = slice(first, first + groups.layout.ulysses)
                self._mask = share.mask_for(near, qkv[0].dtype)
            options = {**options, "mask": self._mask}
        elif share.mask is not None:  # it needs all queries, so this is Ulysses whatever the layout
            layout = Layout(groups.layout.lanes, groups.layout.lane_size, 1)
            groups = replace(groups, layout=layout, ulysses=groups.lane, ring=None)
            chosen = with_the_models_mask
        with self.timing():
            return attention.attend(groups, share.counts(), partial(self._computing, chosen), *qkv)

    def attend_from_whole(self, *qkv: torch.Tensor) -> torch.Tensor:
        """Computes attention where every rank has all the queries, and only its own keys."""
        return attention.merged(self._stacked(attention.partial_attention(*qkv))).to(qkv[0].dtype)

    def _computing(self, kernel: attention.Kernel, *qkv: torch.Tensor) -> torch.Tensor:
        with self.timing(-1):
            return kernel(*qkv)

    @contextmanager
    def timing(self, sign: int = 1) -> Iterator[None]:
        start = self._clock.mark()
        yield
        self._timed.append((sign, start, self._clock.mark()))

    def communication_ms(self) -> float:
        """Returns the time spent on exchanges and waiting. The device must have finished."""
        return sum(sign * self._clock.milliseconds(start, end) for sign, start, end in self._timed)
