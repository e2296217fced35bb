"""torch's collectives for pieces of unequal size. Each starts, and returns a way to wait for it."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

Pending = Callable[[], torch.Tensor]


def part(length: int, index: int, count: int) -> slice:
    """Returns the `index`th of `count` nearly equal slices of `length` items."""
    return slice(length * index // count, length * (index + 1) // count)


def length_of(run: slice) -> int:
    return int(run.stop - run.start)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Views a tensor as bytes, because gloo lacks some types, such as fp8."""
    return tensor.view(-1).view(torch.uint8)


def all_to_all(
    group: dist.ProcessGroup, sent: torch.Tensor, sizes: list[int], shapes: Sequence[Sequence[int]]
) -> Pending:
    """Sends rank i the next `sizes[i]` values, and receives one flat piece of each of `shapes`."""
    counts, width = [math.prod(shape) for shape in shapes], sent.element_size()
    received = sent.new_empty(sum(counts))
    incoming, outgoing = ([count * width for count in each] for each in (counts, sizes))
    work = dist.all_to_all_single(
        as_bytes(received), as_bytes(sent), incoming, outgoing, group, True
    )
    return lambda: _after(work, received)


def all_gather(group: dist.ProcessGroup, own: torch.Tensor, lengths: list[int]) -> Pending:
    """Joins every rank's tensor along axis 0, on which they have these `lengths`."""
    longest = max(lengths)
    spare = longest - len(own)
    sent = torch.cat([own, own[:1].expand(spare, *own.shape[1:])]) if spare else own
    received = own.new_empty(len(lengths), longest, *own.shape[1:])
    pieces = [as_bytes(piece) for piece in received]
    work = dist.all_gather(pieces, as_bytes(sent.contiguous()), group, async_op=True)
    if min(lengths) == longest:
        return lambda: _after(work, received).flatten(0, 1)
    return lambda: torch.cat([t[:n] for t, n in zip(_after(work, received), lengths, strict=True)])


def _after(work: dist.Work | None, result: torch.Tensor) -> torch.Tensor:
    assert work is not None
    work.wait()
    return result
