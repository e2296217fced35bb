"""Computes softmax(q k^T / sqrt(channels)) v over tokens that are divided among ranks.

A rank's q, k, v and result are (batch, its tokens, heads, channels). Heads are independent, so
Ulysses (Jacobs et al., arXiv:2309.14509) trades them for (batch, all tokens, its heads, channels)
and back. Queries are independent too, so Ring (Liu et al., arXiv:2310.01889) leaves a rank its q
and gives it all k and v, here by one gather. USP (Fang and Zhao, arXiv:2405.07719) nests the two.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from ...devices import attention_and_log_sum_exp
from .collectives import Pending, all_gather, all_to_all, length_of, part
from .groups import Groups

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
QKV = tuple[torch.Tensor, ...]
# Heads go in several rounds, so that one travels while another is computed.
TOKENS_FOR_A_ROUND, MOST_ROUNDS = 1536, 4


def attend(groups: Groups, counts: list[int], kernel: Kernel, *qkv: torch.Tensor) -> torch.Tensor:
    """Attends over all tokens. `counts` has each rank's, and `kernel` gets them in rank order."""
    batch, tokens, heads, channels = qkv[0].shape
    size = groups.layout.ulysses
    by_ring_rank = [counts[first : first + size] for first in range(0, len(counts), size)]
    near = by_ring_rank[dist.get_rank(groups.ring) if groups.ring else 0]
    count = max(1, min(heads // size, sum(counts) // TOKENS_FOR_A_ROUND, MOST_ROUNDS))
    rounds = [
        [part(heads, rank * count + index, size * count) for rank in range(size)]
        for index in range(count)
    ]
    arriving = [_to_heads(groups.ulysses, near, owned, qkv) for owned in rounds]
    if groups.ring:
        far = list(map(sum, by_ring_rank))
        arriving = [_with_all_keys(groups.ring, far, *wait()) for wait in arriving]
    returning = []
    for owned in rounds:
        q, k, v = arriving.pop(0)()
        result = kernel(q, k, v) if q.numel() else q  # there may be more ranks than heads
        returning.append(_to_tokens(groups.ulysses, near, owned, result))
    output = qkv[0].new_empty(batch, tokens, heads, channels)
    for owned, wait in zip(rounds, returning, strict=True):
        for run, piece in zip(owned, wait(), strict=True):
            output[:, :, run] = piece
    return output


def _to_heads(
    group: dist.ProcessGroup | None, counts: list[int], owned: list[slice], qkv: QKV
) -> Callable[[], QKV]:
    """Starts one exchange of q, k and v, from own tokens of all heads to all tokens of `owned`."""
    if group is None:
        return lambda: tuple(tensor[:, :, owned[0]] for tensor in qkv)
    batch, tokens, _, channels = qkv[0].shape
    shapes = [(tokens, 3, batch, length_of(run), channels) for run in owned]
    sizes = list(map(math.prod, shapes))
    sent = qkv[0].new_empty(sum(sizes))
    for run, shape, piece in zip(owned, shapes, sent.split(sizes), strict=True):
        for index, tensor in enumerate(qkv):
            piece.view(shape)[:, index] = tensor[:, :, run].transpose(0, 1)
    each = shapes[dist.get_rank(group)][1:]
    wait = all_to_all(group, sent, sizes, [(count, *each) for count in counts])
    return partial(_unstacked, lambda: wait().view(sum(counts), *each))


def _with_all_keys(
    group: dist.ProcessGroup, counts: list[int], q: torch.Tensor, *kv: torch.Tensor
) -> Callable[[], QKV]:
    if not q.numel():  # nor has any other rank of this group a head
        return lambda: (q, *kv)
    wait = all_gather(group, torch.stack([t.transpose(0, 1) for t in kv], 1), counts)
    return lambda: (q, *_unstacked(wait))


def _unstacked(wait: Pending) -> QKV:
    return tuple(tensor.transpose(0, 1) for tensor in wait().unbind(1))


def _to_tokens(
    group: dist.ProcessGroup | None, counts: list[int], owned: list[slice], result: torch.Tensor
) -> Callable[[], list[torch.Tensor]]:
    """Starts the exchange back, which gives this rank its own tokens of each rank's heads."""
    if group is None:
        return lambda: [result]
    batch, _, heads, channels = result.shape
    shapes = [(counts[dist.get_rank(group)], batch, length_of(run), channels) for run in owned]
    sizes = [count * batch * heads * channels for count in counts]
    wait = all_to_all(group, result.transpose(0, 1).contiguous(), sizes, shapes)
    return lambda: [
        piece.view(shape).transpose(0, 1)
        for piece, shape in zip(wait().split(list(map(math.prod, shapes))), shapes, strict=True)
    ]


def partial_attention(*qkv: torch.Tensor) -> torch.Tensor:
    """Attends to this rank's keys only, and appends the scores' log-sum-exp as a last channel."""
    out, lse = attention_and_log_sum_exp(*(tensor.transpose(1, 2) for tensor in qkv))
    return torch.cat([out.float(), lse[..., None].float()], -1).transpose(1, 2)


def merged(partials: torch.Tensor) -> torch.Tensor:
    """Merges stacked `partial_attention`s: the sum over ranks of softmax(log-sum-exp) * output."""
    return (partials[..., :-1] * partials[..., -1:].softmax(0)).sum(0)
