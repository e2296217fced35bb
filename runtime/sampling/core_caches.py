"""ComfyUI's own EasyCache and LazyCache: timed like ours, but never run on top of ours."""

from dataclasses import replace
from functools import partial

import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ...cache_backends.decision import Decision, Reason
from ..blocks.runner import BlockRunner, ModelCall
from ..models.registry import find_family
from ..options import Options, with_wrapper
from ..reporting.records import CallOutcome

OPTION = "easycache"  # both keep their settings here
WRAPPER_KEYS = ("easycache", "lazycache")
BEFORE, AFTER = "slipstream_before", "slipstream_after"


def name_in(model_options: Options) -> str | None:
    holder = model_options.get("transformer_options", {}).get(OPTION)
    return None if holder is None else str(getattr(holder, "name", "EasyCache"))


def remove_from(clone: ModelPatcher) -> None:
    clone.model_options["transformer_options"].pop(OPTION, None)
    for kind in clone.wrappers:
        for key in WRAPPER_KEYS:
            clone.remove_wrappers_with_key(kind, key)


def without(model_options: Options) -> Options:
    """Returns a copy of a run's options that has none of core's caches."""
    options = {k: v for k, v in model_options.get("transformer_options", {}).items() if k != OPTION}
    options["wrappers"] = {
        kind: {key: chain for key, chain in wrappers.items() if key not in WRAPPER_KEYS}
        for kind, wrappers in options.get("wrappers", {}).items()
    }
    return {**model_options, "transformer_options": options}


class CoreCacheObserver:
    """A block runner that also records the calls which EasyCache answers."""

    def __init__(self, runner: BlockRunner, model: BaseModel) -> None:
        self._runner, self._sees_blocks = runner, find_family(model) is not None

    def run(self, call: ModelCall) -> tuple[torch.Tensor, CallOutcome]:
        reached: list[str] = []

        def mark(place: str, executor: WrapperExecutor, *args: object, **kwargs: object) -> object:
            reached.append(place)
            return executor(*args, **kwargs)

        options, kind = call.options, WrappersMP.DIFFUSION_MODEL
        if not self._sees_blocks:
            options = with_wrapper(options, kind, BEFORE, partial(mark, BEFORE), outermost=True)
            options = with_wrapper(options, kind, AFTER, partial(mark, AFTER))
        output, outcome = self._runner.run(replace(call, options=options))
        if reached == [BEFORE]:
            return output, CallOutcome(Decision(Reason.OTHER_CACHE))
        if outcome.blocks_total and outcome.blocks_run is None:
            return output, replace(outcome, decision=Decision(Reason.OTHER_CACHE), blocks_run=0)
        return output, outcome
