"""The methods that nodes have put on a MODEL, and the wrappers that start a run from them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import comfy.cli_args
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from comfy.samplers import KSAMPLER, CFGGuider

from ..blocks.memory import reserve
from ..options import Options, with_wrapper
from ..reporting import journal
from ..reporting.events import PageEvents
from .job import SamplingJob
from .method import Method, MethodRun
from .rehearsal import separate_copy
from .run import Run
from .summary import summarise

KEY, MEMORY_PLANS, SHAPES = "slipstream", "slipstream_memory_plans", "slipstream_shapes"


@dataclass(frozen=True)
class Plan:
    methods: dict[str, Method]  # by slot. The first is outermost around an evaluation
    nodes: dict[str, str | None]  # by slot, the id of the node that added the method

    @property
    def active(self) -> dict[str, Method]:
        off = {slot for method in self.methods.values() for slot in method.turns_off}
        return {slot: method for slot, method in self.methods.items() if slot not in off}


def plan_of(patcher: ModelPatcher) -> Plan:
    return patcher.get_attachment(KEY) or Plan({}, {})


def with_method(patcher: ModelPatcher, method: Method) -> ModelPatcher:
    """A clone of the MODEL, with `method` in the place of any other in its slot."""
    method.check(patcher)
    earlier = plan_of(patcher)
    plan = Plan(
        {**earlier.methods, method.slot: method},
        {**earlier.nodes, method.slot: journal.executing_node()},
    )
    clone = patcher.clone()
    clone.set_attachments(KEY, plan)
    for kind, wrapper in (
        (WrappersMP.OUTER_SAMPLE, partial(_reserve_memory, plan)),
        (WrappersMP.SAMPLER_SAMPLE, partial(_sample, plan)),
    ):
        clone.remove_wrappers_with_key(kind, KEY)
        clone.add_wrapper_with_key(kind, KEY, wrapper)
    return clone


def _reserve_memory(
    plan: Plan, executor: WrapperExecutor, noise: torch.Tensor, *args: object, **kwargs: Any
) -> torch.Tensor:
    """Before ComfyUI loads the model."""
    guider = cast(CFGGuider, executor.class_obj)
    shapes = kwargs.get("latent_shapes") or [noise.shape]
    planned = {
        slot: memory
        for slot, method in plan.active.items()
        if (memory := method.memory_plan(guider, shapes))
    }
    options = guider.model_options  # this run's own copy
    options[MEMORY_PLANS], options[SHAPES] = planned, shapes
    if not planned:
        return executor(noise, *args, **kwargs)
    wrapper = partial(reserve, sum(memory.reserved_bytes for memory in planned.values()))
    # Innermost, after any wrapper that changes the shape.
    options["transformer_options"] = with_wrapper(
        options["transformer_options"], WrappersMP.PREPARE_SAMPLING, KEY, wrapper
    )
    with _without_comfy_compiler():
        return executor(noise, *args, **kwargs)


@contextmanager
def _without_comfy_compiler() -> Iterator[None]:
    """Newer ComfyUI's own compiler aborts the process when a tensor outlives its block."""
    flags = vars(comfy.cli_args.args)
    if flags.get("disable_comfy_compiler", True):
        yield
        return
    flags["disable_comfy_compiler"] = True
    try:
        yield
    finally:
        flags["disable_comfy_compiler"] = False


def _sample(
    plan: Plan,
    executor: WrapperExecutor,
    guider: CFGGuider,
    sigmas: torch.Tensor,
    extra_args: Options,
    callback: Callable[..., object] | None,
    noise: torch.Tensor,
    latent_image: torch.Tensor | None = None,
    denoise_mask: torch.Tensor | None = None,
    *args: object,
    **kwargs: object,
) -> torch.Tensor:
    inputs = (noise, latent_image, denoise_mask)
    if len(sigmas) < 2:
        return executor(guider, sigmas, extra_args, callback, *inputs, *args, **kwargs)
    sampler = cast(KSAMPLER, executor.class_obj)
    job = SamplingJob(
        guider=guider,
        sampler=sampler,
        sigmas=sigmas.clone(),  # uni_pc changes them in place
        latent_shape=noise.shape,
        mask=denoise_mask,
        seed=extra_args.get("seed"),
        packed_shapes=guider.model_options.get(SHAPES) or [noise.shape],
        turned_off=frozenset(plan.methods.keys() - plan.active.keys()),
    )
    unused_sampler = separate_copy(sampler)

    def sample_again(methods: list[MethodRun]) -> torch.Tensor:
        unseen = Run(job, methods, None)
        with (
            _leading_to(unseen, guider, extra_args) as arguments,
            torch.random.fork_rng(devices=[]),
        ):
            return separate_copy(unused_sampler).sample(
                guider, job.sigmas.clone(), arguments, partial(unseen.callback, None), *inputs, True
            )

    memory = guider.model_options.get(MEMORY_PLANS, {})
    methods = {slot: method.start(job, memory.get(slot)) for slot, method in plan.active.items()}
    events = PageEvents(*plan.nodes.values())
    run = Run(job, list(methods.values()), events)
    try:
        with _leading_to(run, guider, extra_args) as arguments:
            callback = partial(run.callback, callback)
            latent = executor(guider, sigmas, arguments, callback, *inputs, *args, **kwargs)
            run.timeline.finish()
        for method in methods.values():
            method.after_sampling(latent, sample_again)
    finally:
        for method in methods.values():
            method.release()
    reports = {
        slot: report
        for slot, method in methods.items()
        if (report := method.report(run.timeline, latent))
    }
    summary = summarise(job, run.timeline, plan.nodes, reports, latent)
    journal.add_run(summary)
    for slot in sorted(reports):
        journal.log(reports[slot])
    events.send("run", summary)
    return latent


@contextmanager
def _leading_to(run: Run, guider: CFGGuider, extra_args: Options) -> Iterator[Options]:
    """The sampler's arguments for this run. Meanwhile the guider's own options lead to it too."""
    guider_options = guider.model_options
    guider.model_options = run.added_to(guider_options)
    try:
        yield {**extra_args, "model_options": run.added_to(extra_args["model_options"])}
    finally:
        guider.model_options = guider_options
        run.release()
