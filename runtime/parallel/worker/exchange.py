"""One rank's view of a model call: its share of the tokens, and its exchanges with the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from ...reporting.clock import Clock
from . import attention
from .groups import Groups

Output = TypeVar("Output")


class Exchange:
    def __init__(self, groups: Groups, clock: Clock) -> None:
        self.rank, self.count = dist.get_rank(groups.sequence), groups.layout.lane_size
        self._groups, self._clock = groups, clock
        self._timed: list[tuple[int, object, object]] = []

    def declare(self, lengths: list[int]) -> None:
        """The sequences to share. If a rank would get nothing, each takes everything."""
        if min(lengths) < self.count:
            self.rank, self.count = 0, 1

    def part(self, length: int, rank: int | None = None) -> slice:
        rank = self.rank if rank is None else rank
        return slice(length * rank // self.count, length * (rank + 1) // self.count)

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's tokens, copied so that the rest can be freed."""
        return tensor[:, self.part(tensor.shape[1])].clone(memory_format=torch.contiguous_format)

    def gather(self, tokens: torch.Tensor, length: int) -> torch.Tensor:
        parts = [self.part(length, rank) for rank in range(self.count)]
        spare = -(-length // self.count) - tokens.shape[1]
        pieces = self._all(torch.nn.functional.pad(tokens, (0, 0, 0, spare)))
        return torch.cat(
            [piece[:, : part.stop - part.start] for piece, part in zip(pieces, parts, strict=True)],
            1,
        )

    def reduce(self, sums: torch.Tensor) -> torch.Tensor:
        """Summed in double precision and in rank order, so that every rank decides alike."""
        return torch.stack(self._all(sums.cpu().double())).sum(0)

    def _all(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        if self.count == 1:
            return [tensor]
        tensor = tensor.contiguous()
        pieces = [torch.empty_like(tensor) for _ in range(self.count)]
        with self._timing(+1):
            dist.all_gather(pieces, tensor, group=self._groups.sequence)
        return pieces

    def attend(
        self,
        local: Callable[..., torch.Tensor],
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        heads: int,
        skip_reshape: bool = False,
        **options: object,
    ) -> torch.Tensor:
        """ComfyUI's `optimized_attention_override`, for self-attention over every rank's tokens."""
        if self.count == 1:
            return local(q, k, v, heads, skip_reshape=skip_reshape, **options)

        def own_kernel(*qkv: torch.Tensor) -> torch.Tensor:
            flat = local(
                *(t.transpose(1, 2) for t in qkv), qkv[0].shape[2], skip_reshape=True, **options
            )
            return flat.unflatten(2, qkv[0].shape[2:])

        groups = self._groups
        kernel: attention.Kernel = partial(self._computing, own_kernel)
        if groups.layout.ring > 1:
            with_lse = partial(self._computing, attention.attention_with_lse)
            kernel = partial(attention.ring, groups.ring, with_lse)
        if groups.layout.ulysses > 1:
            kernel = partial(attention.ulysses, groups.ulysses, kernel)
        qkv = (
            t.transpose(1, 2) if skip_reshape else t.unflatten(2, (heads, -1)) for t in (q, k, v)
        )
        with self._timing(+1):
            return kernel(*qkv).flatten(2)

    def _computing(self, kernel: Callable[..., Output], *qkv: torch.Tensor) -> Output:
        with self._timing(-1):
            return kernel(*qkv)

    @contextmanager
    def _timing(self, sign: int) -> Iterator[None]:
        start = self._clock.mark()
        yield
        self._timed.append((sign, start, self._clock.mark()))

    def communication_ms(self) -> float:
        """Exchanging tensors and waiting for other ranks. The device must have finished."""
        return sum(sign * self._clock.milliseconds(start, end) for sign, start, end in self._timed)
