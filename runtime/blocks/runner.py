"""Runs a model call with hooks on its blocks. ComfyUI's process and the workers both use this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from comfy.model_base import BaseModel
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch.nn import Module

from ...cache_backends.decision import Decision, Reason
from ..models.generic import Generic, NotCacheable
from ..models.registry import find_family, unsupported
from ..models.twins import uncompiled
from ..options import Options, with_wrapper
from ..reporting.records import CallOutcome
from .compiling import compiler_of, with_compiled_blocks, with_higher_graph_limit
from .hooks import BlockHooks, Shard
from .spans import CallPosition, SpanSource

PREFETCH = "prefetch_dynamic_vbars"


@dataclass(frozen=True)
class ModelCall:
    # Runs the call on a network, which may be a twin of the model's, with these options.
    forward: Callable[[Module, Options], torch.Tensor]
    options: Options  # transformer_options
    keywords: Options  # the model's further arguments
    position: CallPosition | None  # None where no cache may act
    shard: Shard | None = None  # in a worker


class BlockRunner(Protocol):
    """Runs one sampling run's model calls, in this process or in workers."""

    def run(self, call: ModelCall) -> tuple[torch.Tensor, CallOutcome]: ...


class LocalBlockRunner:
    """Runs the calls of a model whose weights are in this process."""

    def __init__(self, model: BaseModel, spans: SpanSource | None, model_options: Options) -> None:
        self.family = family = find_family(model)
        self._model, self._spans = model, spans
        network = model.diffusion_model
        self._is_compiled = network is not uncompiled(network)
        if family is None or spans is None or spans.is_off:
            return
        if isinstance(family, Generic):
            path = f"the {len(family.blocks)} blocks in {next(iter(family.stacks.values()))!r}"
            spans.findings.note(f"This model is not a known one; the cache works on {path}.")
        if family.cost_of_hooks:
            spans.findings.note(family.cost_of_hooks)
        if self._is_compiled and (compile_one := compiler_of(network, model_options)):
            self.family = type(family)(with_compiled_blocks(family, compile_one))
        elif self._is_compiled:
            advice = "CUDA graphs cannot skip blocks, so they were off. Use inductor."
            spans.findings.note(advice, is_warning=True)

    def run(self, call: ModelCall) -> tuple[torch.Tensor, CallOutcome]:
        family, forward, options = self.family, call.forward, call.options
        span = self._spans.span(call.position, family) if self._spans else Reason.NO_CACHE
        needs_trial = isinstance(family, Generic) and family.parameters is None
        # Merely counting blocks must not change how the model runs.
        if isinstance(span, Reason) and (
            family is None or family.cost_of_hooks or self._is_compiled or needs_trial
        ):
            return forward(self._model.diffusion_model, options), CallOutcome(Decision(span))
        assert family is not None
        if not isinstance(span, Reason):
            options = with_wrapper(options, WrappersMP.DIFFUSION_MODEL, "slipstream", _no_prefetch)
        if self._is_compiled:
            forward = with_higher_graph_limit(forward, family)
        if isinstance(family, Generic) and needs_trial:
            return self._trial(family, lambda network: forward(network, options))
        hooks = BlockHooks(family, span, call.position.step if call.position else 0, call.shard)
        if family.parameters is None:
            output = forward(family.network, hooks.added_to(options))
        else:
            output = forward(family.with_forwards(hooks.run_block), options)
        return output, hooks.outcome(call.keywords)

    def _trial(
        self, family: Generic, forward: Callable[[Module], torch.Tensor]
    ) -> tuple[torch.Tensor, CallOutcome]:
        try:
            output = family.trial(forward)
        except NotCacheable as cause:
            raise unsupported(self._model, self._spans.name if self._spans else "", cause) from None
        count = len(family.blocks)
        return output, CallOutcome(Decision(Reason.WARMUP), count, count)


def _no_prefetch(executor: WrapperExecutor, *args: object, **kwargs: object) -> object:
    """Turns off dynamic VRAM's prefetching, which would load the weights of skipped blocks."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, dict) and value.get(PREFETCH):
            value[PREFETCH] = False  # in this call's own copy of the options
    return executor(*args, **kwargs)
