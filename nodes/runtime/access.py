"""One run's way to the blocks of one model in this process."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP

from ...cache_backends.decision import Decision, Reason
from .blocks import BlockPass, Hook, Span, Verdict
from .compiling import compiler_of, room_to_compile, with_compiled_blocks
from .families import find_family, unsupported
from .families.base import BlockKey
from .families.generic import Generic, NotCacheable
from .spans import Spans
from .twins import named_arguments, twin, uncompiled, with_forwards

PREFETCH = "prefetch_dynamic_vbars"
Call = Callable[[Any, dict[str, Any]], torch.Tensor]  # from ComfyUI's executor and the options


class Access:
    def __init__(self, model: Any, spans: Spans | None, model_options: dict[str, Any]) -> None:
        self.family = family = find_family(model)
        self._model, self._spans = model, spans
        network = model.diffusion_model
        self._compiled = network is not uncompiled(network)
        if family is None or spans is None or spans.config.is_off:
            return
        if isinstance(family, Generic):
            path = f"the {len(family.blocks)} blocks in {next(iter(family.stacks.values()))!r}"
            spans.notes[f"This model is not a known one; the cache works on {path}."] = None
        if self._compiled and (compile_one := compiler_of(network, model_options)):
            self.family = type(family)(with_compiled_blocks(family, compile_one))
        elif self._compiled:
            note = "Warning: CUDA graphs cannot skip blocks, so they were off. Use inductor."
            spans.notes[note] = None

    def call(
        self,
        call: Call,
        executor: Any,
        options: dict[str, Any],
        keywords: dict[str, Any],
        span: Span | Reason,
        step: int,
    ) -> tuple[torch.Tensor, Verdict]:
        family = self.family
        untried = isinstance(family, Generic) and family.parameters is None
        if family is None or (isinstance(span, Reason) and (self._compiled or untried)):
            # Merely counting blocks must not change how the model runs.
            return call(executor, options), Verdict(Decision(Reason(span)))
        if isinstance(span, Span):
            options = _without_prefetch(options)
        if self._compiled:
            call = room_to_compile(family)(call)
        if isinstance(family, Generic) and untried:
            return self._trial(family, lambda network: call(_on(network, executor), options))
        blocks = BlockPass(family, span, step)
        if family.parameters is not None:
            shim = partial(_as_hook, blocks.hooks({}), family.parameters)
            output = call(_on(with_forwards(family, shim), executor), options)
        else:
            executor = _on(family.network, executor) if self._compiled else executor
            output = call(executor, blocks.hooked(options))
        return output, blocks.verdict(keywords)

    def _trial(
        self, family: Generic, call: Callable[[Any], torch.Tensor]
    ) -> tuple[torch.Tensor, Verdict]:
        try:
            output = family.trial(call)
        except NotCacheable as cause:
            name = self._spans.config.name if self._spans else ""
            raise unsupported(self._model, name, cause) from None
        count = len(family.blocks)
        return output, Verdict(Decision(Reason.WARMUP), count, count)


def _on(network: Any, executor: Any) -> Any:
    """The rest of an APPLY_MODEL chain, on a twin of its model that holds `network`."""
    redirected = copy.copy(executor)
    redirected.class_obj = twin(executor.class_obj, {"diffusion_model": network})
    redirected.original = getattr(redirected.class_obj, executor.original.__name__)
    return redirected


def _as_hook(
    hooks: dict[BlockKey, Hook],
    parameters: dict[str, dict[str, str]],
    key: BlockKey,
    block: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Calls a block's hook as a loop with hooks would."""
    names, given = parameters[key[0]], named_arguments(block, args, kwargs)
    streams = [role for role in names if role in ("img", "txt")]

    def original_block(_: Any) -> dict[str, Any]:  # our hooks never change a running block's input
        results = block(*args, **kwargs)
        return dict(zip(streams, results if len(streams) > 1 else [results], strict=True))

    state = {role: given[name] for role, name in names.items()}
    results = hooks[key](state, {"original_block": original_block})
    return tuple(results[role] for role in streams) if len(streams) > 1 else results["img"]


def _without_prefetch(options: dict[str, Any]) -> dict[str, Any]:
    """Under dynamic VRAM, LTX-2's loop loads each block's weights before the block's hook."""
    wrappers = options.get("wrappers", {})
    kind = WrappersMP.DIFFUSION_MODEL
    added = {**wrappers.get(kind, {}), "slipstream": [_turn_off_prefetch]}
    return {**options, "wrappers": {**wrappers, kind: added}}


def _turn_off_prefetch(executor: Any, *args: Any, **kwargs: Any) -> Any:
    for value in (*args, *kwargs.values()):
        if isinstance(value, dict) and value.get(PREFETCH):
            value[PREFETCH] = False  # in this call's own copy of the options
    return executor(*args, **kwargs)
