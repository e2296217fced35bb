"""The two wrappers through which ComfyUI's sampling starts a run of the methods."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import comfy.cli_args
import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from comfy.samplers import KSAMPLER, CFGGuider

from ...blocks.memory import LatentShapes, MemoryPlan, reserve
from ...devices import drawing_from, random_state
from ...options import Options, with_wrapper
from ...reporting.events import PageEvents
from .. import core_caches
from ..job import JobOutline, SamplingJob
from ..method import Method, MethodRun, Plan, Sampled, StartOver
from ..rehearsal import separate_copy
from ..streams import all_conds
from .progress import Progress
from .run import Run
from .summary import publish

KEY, COMPILER_FLAG = "slipstream_preparation", "disable_comfy_compiler"


@dataclass(frozen=True)
class Preparation:
    """What `around_loading` hands to `around_sampler`, through the run's options."""

    memory: dict[str, MemoryPlan]  # They are listed by slot.
    shapes: LatentShapes
    compiler_flag: bool | None  # It is the user's own setting.
    reports_due: list[Callable[[], None]] = field(default_factory=list)
    started: float = field(default_factory=time.perf_counter)


def around_loading(
    methods: dict[str, Method],
    executor: WrapperExecutor,
    noise: torch.Tensor,
    latent_image: torch.Tensor,
    sampler: KSAMPLER,
    sigmas: torch.Tensor,
    *args: object,
    **kwargs: Any,
) -> torch.Tensor:
    """Reserves memory before ComfyUI loads the model, and reports once it may be unloaded."""
    guider = cast(CFGGuider, executor.class_obj)
    shapes = kwargs.get("latent_shapes") or [noise.shape]
    outline = JobOutline(guider, sampler, sigmas, shapes)
    memory = {slot: plan for slot, each in methods.items() if (plan := each.memory_plan(outline))}
    options = guider.model_options  # This is the run's own copy.
    compiler_flag = getattr(comfy.cli_args.args, COMPILER_FLAG, None)
    options[KEY] = preparation = Preparation(memory, shapes, compiler_flag)
    with ExitStack() as stack:
        if memory:
            wrapper = partial(reserve, sum(plan.reserved_bytes for plan in memory.values()))
            # It goes innermost, after any wrapper that changes the shape.
            options["transformer_options"] = with_wrapper(
                options["transformer_options"], WrappersMP.PREPARE_SAMPLING, KEY, wrapper
            )
        if any(methods[slot].keeps_block_tensors for slot in memory):
            # Newer ComfyUI's own compiler aborts the process when a tensor outlives its block.
            stack.enter_context(_with_compiler_flag(True))
        latent = executor(noise, latent_image, sampler, sigmas, *args, **kwargs)
    while preparation.reports_due:
        preparation.reports_due.pop(0)()
    return latent


@contextmanager
def _with_compiler_flag(is_disabled: bool | None) -> Iterator[None]:
    """Does nothing with None, or on a ComfyUI that has no compiler."""
    flags = vars(comfy.cli_args.args)
    before = {COMPILER_FLAG: flags[COMPILER_FLAG]} if COMPILER_FLAG in flags else {}
    flags.update(dict.fromkeys(before if is_disabled is not None else (), is_disabled))
    try:
        yield
    finally:
        flags.update(before)


def around_sampler(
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
    preparation: Preparation | None = guider.model_options.get(KEY)
    methods = plan.active
    job = SamplingJob(
        guider=guider,
        sampler=cast(KSAMPLER, executor.class_obj),
        sigmas=sigmas.clone(),  # uni_pc changes them in place.
        noise=noise,
        latent_image=latent_image,
        mask=denoise_mask,
        seed=extra_args.get("seed"),
        packed_shapes=preparation.shapes if preparation else [noise.shape],
        nodes={slot: origin.node_id() for slot, origin in plan.origins.items()},
        lossy=[slot for slot in plan.lossy if slot in methods],
        turned_off=[slot for slot in plan.lossy if slot not in methods],
        passive_nodes=plan.passive_nodes,
        loading_ms=(time.perf_counter() - preparation.started) * 1000 if preparation else 0,
    )
    memory = preparation.memory if preparation else {}
    runs = {slot: method.start(job, memory.get(slot)) for slot, method in methods.items()}
    samples_again = any(method.samples_again for method in runs.values())
    progress = Progress(callback, list(runs.values()))
    again = Repeater(job, executor, extra_args, progress, copies_inputs=samples_again)
    events = PageEvents(job.nodes.values(), (each.node_id() for each in plan.displaced))
    run = Run(job, list(runs.values()), events)
    with _releasing(list(runs.values())):
        result = None
        with suppress(StartOver), _leading_to(run, guider, extra_args) as arguments:
            callback = partial(run.callback, progress.step)
            latent = executor(guider, sigmas, arguments, callback, *inputs, *args, **kwargs)
            run.timeline.finish()
            result = Sampled(latent, run.timeline, run.denoised)
        if result is None:
            result = again.sample([])
            progress.deliver(result.denoised, result.latent)
        for method in runs.values():
            better = method.samples_again and method.after_sampling(result, again.sample)
            if better:
                result = better
                progress.deliver(better.denoised, better.latent)
            method.release()
        progress.finish()
    report = partial(publish, job, result.timeline, runs, result.latent, events)
    if preparation:
        preparation.reports_due.append(report)
    else:  # Another pack's guider went round the outer wrapper.
        report()
    return result.latent


class Repeater:
    """Samples a job again, unseen and with no lossy speed-up. It is made before the first run."""

    def __init__(
        self,
        job: SamplingJob,
        executor: WrapperExecutor,
        extra_args: Options,
        progress: Progress,
        copies_inputs: bool,
    ) -> None:
        self._progress = progress
        self._job, self._executor, self._extra_args = job, executor, extra_args
        self._sampler = separate_copy(job.sampler)
        # Another node may write to them, but a run that seldom starts over need not pay for that.
        given = (job.noise, job.latent_image)
        self._inputs = [t.clone() if copies_inputs and t is not None else t for t in given]
        self._compiler_flag = getattr(job.guider.model_options.get(KEY), "compiler_flag", None)
        self._random = random_state(job.noise.device)

    def sample(self, methods: list[MethodRun]) -> Sampled:
        job, rest = self._job, copy.copy(self._executor)  # Other nodes' wrappers run again too.
        rest.class_obj = sampler = separate_copy(self._sampler)
        rest.original = sampler.sample
        run = Run(job, methods, None, self._progress.computed)
        # Other nodes drop their state only here, and this run must not inherit the last one's.
        running = [each for each in job.patchers if getattr(each.model, "current_patcher", None)]
        for patcher in running:
            patcher.cleanup()
        for patcher in reversed(running):  # As in core, the main one starts last.
            patcher.pre_run()
        _rewind_hooks(job.guider)
        with (
            _with_compiler_flag(self._compiler_flag),  # No method that samples again keeps blocks.
            _releasing(methods),
            _leading_to(run, job.guider, self._extra_args, core_caches.without) as arguments,
            drawing_from(self._random),  # The noise of s_churn has no seed of its own.
        ):
            inputs = [None if t is None else t.clone() for t in self._inputs]
            callback = partial(run.callback, None)
            latent = rest(
                job.guider, job.sigmas.clone(), arguments, callback, *inputs, job.mask, True
            )
            run.timeline.finish()
        return Sampled(latent, run.timeline, run.denoised)


@contextmanager
def _releasing(methods: list[MethodRun]) -> Iterator[None]:
    try:
        yield
    finally:
        for method in methods:
            method.release()


def _rewind_hooks(guider: CFGGuider) -> None:
    """A hook LoRA's keyframes only move forward."""
    for cond in all_conds(guider):
        if hooks := cond.get("hooks"):
            hooks.reset()


@contextmanager
def _leading_to(
    run: Run, guider: CFGGuider, extra_args: Options, change: Callable[[Options], Options] = dict
) -> Iterator[Options]:
    """Gives the sampler's arguments for this run, and points the guider's options to it too."""
    guider_options = guider.model_options
    guider.model_options = run.added_to(change(guider_options))
    try:
        yield {**extra_args, "model_options": run.added_to(change(extra_args["model_options"]))}
    finally:
        guider.model_options = guider_options
        run.release()
