"""Under torch.compile, a block cache compiles the blocks one by one, and not the whole network.

The decisions then stay outside compiled code, so no step and no setting can cause a recompile.
Core's TorchCompileModel also drops the guards on the options that hold block hooks: a network
that it had once compiled without them would never call them.
"""

from collections.abc import Callable
from functools import partial

import torch

from ..models.family import Family, Network
from ..models.twins import twin
from ..options import Options

SETTINGS = "torch_compile_kwargs"
# A CUDA graph's output is overwritten by its next replay, which would be the next block's.
MODES_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}
Forward = Callable[..., torch.Tensor]
Compile = Callable[[Forward], Forward]


def compiler_of(compiled: Network, model_options: Options) -> Compile | None:
    """Returns a compiler with the settings of `compiled`, or None if it used only CUDA graphs."""
    if SETTINGS not in model_options:  # by another pack
        return compiled.dynamo_ctx
    return block_compiler(model_options[SETTINGS])


def block_compiler(settings: Options) -> Compile | None:
    """Makes a picklable compiler from TorchCompileModel's settings, or None for CUDA graphs."""
    if settings["backend"] == "cudagraphs":
        return None
    # One graph serves every block, so it needs its guards on what differs between them.
    options = {k: v for k, v in (settings["options"] or {}).items() if k != "guard_filter_fn"}
    mode = MODES_WITHOUT_CUDA_GRAPHS.get(settings["mode"], settings["mode"])
    return partial(torch.compile, **{**settings, "options": options or None, "mode": mode})


def with_compiled_blocks(family: Family, compile_one: Compile) -> torch.nn.Module:
    blocks = {
        key: twin(block, forward=compile_one(block.forward)) for key, block in family.blocks.items()
    }
    return family.with_blocks(blocks)


def with_higher_graph_limit(forward: Forward, family: Family) -> Forward:
    """Raises dynamo's limit on graphs, because offloaded blocks with a LoRA need one each."""
    limit = max(torch._dynamo.config.cache_size_limit, 2 * len(family.blocks))
    return torch._dynamo.config.patch(cache_size_limit=limit)(forward)
