"""The one adapter to diffusers' Ulysses and Ring attention, which diffusers does not export."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
import torch.distributed as dist
from diffusers.models.attention_dispatch import (
    TemplatedRingAnythingAttention,
    TemplatedUlyssesAnythingAttention,
)
from diffusers.utils import is_torch_version

# From q, k and v to the result, each (batch, tokens, heads, channels).
Kernel = Callable[..., torch.Tensor]
KernelWithLse = Callable[..., tuple[torch.Tensor, torch.Tensor]]


def attention_with_lse(*qkv: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Ring merges partial results by their log-sum-exp, which only torch's own kernels give."""
    q, k, v = (tensor.transpose(1, 2) for tensor in qkv)
    aten = torch.ops.aten
    if q.device.type == "cpu":
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
    elif q.dtype != torch.float32 and torch.cuda.get_device_capability(q.device)[0] >= 8:
        out, lse, *_ = aten._scaled_dot_product_flash_attention(q, k, v)
    else:
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, None, True)
    return out.transpose(1, 2), lse[..., : q.shape[2]].transpose(1, 2)  # CUDA pads its length


def _through(
    template: type[torch.autograd.Function],
    group: dist.ProcessGroup,
    kernel: Kernel | KernelWithLse,
    *qkv: torch.Tensor,
) -> torch.Tensor:
    mesh = SimpleNamespace(get_group=lambda: group)
    settings = SimpleNamespace(
        _ulysses_mesh=mesh,
        _ring_mesh=mesh,
        _ring_local_rank=dist.get_rank(group),
        ring_degree=dist.get_world_size(group),
        convert_to_fp32=True,
    )
    result: torch.Tensor = template.forward(
        SimpleNamespace(),  # autograd's context, which nothing reads
        *qkv,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        enable_gqa=False,
        return_lse=False,
        forward_op=lambda _, q, k, v, *args, **kwargs: kernel(q, k, v),
        backward_op=None,
        _parallel_config=SimpleNamespace(context_parallel_config=settings),
    )
    return result


def ring(
    group: dist.ProcessGroup, kernel_with_lse: KernelWithLse, *qkv: torch.Tensor
) -> torch.Tensor:
    def kernel(*qkv: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse = kernel_with_lse(*qkv)
        # Before 0.40, diffusers adds this axis only on an older torch.
        return out, lse[..., None] if is_torch_version(">=", "2.9.0") else lse

    return _through(TemplatedRingAnythingAttention, group, kernel, *qkv)


def ulysses(group: dist.ProcessGroup, kernel: Kernel, *qkv: torch.Tensor) -> torch.Tensor:
    heads = qkv[0].shape[2]
    # diffusers' own padding fails where a rank would get no real head.
    if spare := -heads % dist.get_world_size(group):
        qkv = tuple(torch.nn.functional.pad(tensor, (0, 0, 0, spare)) for tensor in qkv)
    return _through(TemplatedUlyssesAnythingAttention, group, kernel, *qkv)[:, :, :heads]
