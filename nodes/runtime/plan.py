"""What Slipstream's nodes have asked of a MODEL, and the wrappers that carry it out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import comfy.cli_args
from comfy.model_patcher import create_model_options_clone
from comfy.patcher_extension import WrappersMP

from ...cache_backends.auto.config import AutoCacheConfig
from . import core_caches, journal
from .events import Audience
from .families import require_family
from .memory import reserve, room_for
from .parallel.refusals import refuse
from .parallel.remote import remote_of
from .run import CacheConfig, Run
from .spans import check_fits
from .summary import summarise

KEY, ROOM = "slipstream", "slipstream_room"


@dataclass(frozen=True)
class Plan:
    cache: CacheConfig | None = None
    replaced: str | None = None
    cache_node: str | None = None
    timing_node: str | None = None
    loader_node: str | None = None


def with_cache(patcher: Any, config: CacheConfig) -> Any:
    if not isinstance(config, AutoCacheConfig):
        check_fits(config, require_family(patcher.model, config.name))
    if getattr(config, "calibrator", None) == "dmd":
        if remote_of(patcher.model):
            refuse("the dmd calibrator, which would fit each shard apart", "Use taylorseer or foca")
        if patcher.load_device.type == "mps":
            raise ValueError(
                "The dmd calibrator computes in float64, which Apple's MPS lacks. "
                "Use taylorseer or foca."
            )
    earlier = _plan_of(patcher).cache
    replaced = core_caches.name_in(patcher.model_options) or (earlier and earlier.name)
    clone = _with(patcher, cache=config, replaced=replaced, cache_node=journal.executing_node())
    core_caches.remove_from(clone)
    return clone


def with_timing(patcher: Any) -> Any:
    return _with(patcher, timing_node=journal.executing_node())


def with_workers(patcher: Any) -> Any:
    return _with(patcher, loader_node=journal.executing_node())


def _plan_of(patcher: Any) -> Plan:
    return patcher.get_attachment(KEY) or Plan()


def _with(patcher: Any, **changes: Any) -> Any:
    plan = replace(_plan_of(patcher), **changes)
    clone = patcher.clone()
    clone.set_attachments(KEY, plan)
    wrappers: dict[str, Any] = {
        WrappersMP.OUTER_SAMPLE: _prepare,
        WrappersMP.SAMPLER_SAMPLE: _sample,
    }
    for kind, wrapper in wrappers.items():
        clone.remove_wrappers_with_key(kind, KEY)
        clone.add_wrapper_with_key(kind, KEY, partial(wrapper, plan))
    return clone


def _prepare(plan: Plan, executor: Any, noise: Any, *args: Any, **kwargs: Any) -> Any:
    """Makes room for a block cache, before ComfyUI loads the model."""
    cache, guider = plan.cache, executor.class_obj
    if cache is None or isinstance(cache, AutoCacheConfig) or cache.is_off:
        return executor(noise, *args, **kwargs)
    family = require_family(guider.model_patcher.model, cache.name)
    room = room_for(cache, family, guider, kwargs.get("latent_shapes") or [noise.shape])
    options = guider.model_options  # this run's own copy
    options[ROOM] = room
    wrappers = options["transformer_options"]["wrappers"].setdefault(
        WrappersMP.PREPARE_SAMPLING, {}
    )
    wrappers[KEY] = [partial(reserve, room.reserved_bytes)]  # last, after any that change the shape
    with _without_comfy_compiler():
        return executor(noise, *args, **kwargs)


@contextmanager
def _without_comfy_compiler() -> Iterator[None]:
    """Newer ComfyUI's own compiler aborts the process when a tensor outlives its block."""
    flags = comfy.cli_args.args
    if getattr(flags, "disable_comfy_compiler", True):
        yield
        return
    flags.disable_comfy_compiler = True
    try:
        yield
    finally:
        flags.disable_comfy_compiler = False


def _sample(
    plan: Plan,
    executor: Any,
    guider: Any,
    sigmas: Any,
    extra_args: dict[str, Any],
    callback: Any,
    noise: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if len(sigmas) < 2:
        return executor(guider, sigmas, extra_args, callback, noise, *args, **kwargs)
    audience = Audience(plan.cache_node, plan.timing_node, plan.loader_node)
    mask = args[1] if len(args) > 1 else kwargs.get("denoise_mask")
    room = guider.model_options.get(ROOM)
    cache: Any = plan.cache
    cache = replace(cache, cache_device=room.cache_device) if room else cache
    run = Run(cache, guider, executor.class_obj, sigmas, audience, noise.shape, mask)
    extra_args = {**extra_args, "model_options": _wrapped(extra_args["model_options"], run)}
    original_options = guider.model_options
    guider.model_options = _wrapped(original_options, run)
    try:
        callback = partial(run.callback, callback)
        samples = executor(guider, sigmas, extra_args, callback, noise, *args, **kwargs)
        run.timeline.finish()
    finally:
        guider.model_options = original_options
        run.release()
    summary = summarise(
        run, plan.cache, plan.replaced, room, guider, extra_args.get("seed"), samples
    )
    summary = {"cache_node": plan.cache_node, "timing_node": plan.timing_node, **summary}
    journal.publish(summary)
    audience.send("run", summary)
    return samples


def _wrapped(model_options: dict[str, Any], run: Run) -> dict[str, Any]:
    """A copy of the options that leads to `run`, so that no state needs a home on the model."""
    options: dict[str, Any] = create_model_options_clone(model_options)
    wrappers = options.setdefault("transformer_options", {}).setdefault("wrappers", {})
    # Outermost, to see every evaluation; innermost, to see every other node's block hooks.
    outer, inner = WrappersMP.PREDICT_NOISE, WrappersMP.APPLY_MODEL
    wrappers[outer] = {KEY: [run.predict_noise], **wrappers.get(outer, {})}
    wrappers[inner] = {**wrappers.get(inner, {}), KEY: [run.apply_model]}
    return options
