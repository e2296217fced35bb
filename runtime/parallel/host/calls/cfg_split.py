"""CFG parallel: cond and uncond at the same time, each on half of the workers."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from comfy.model_base import BaseModel
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ....options import Options
from .remote_calls import LANE, WHY_NOT_SPLIT

KEY = "slipstream"  # of our own wrappers, which expect two lanes


def why_not(executor: WrapperExecutor, options: Options) -> str | None:
    """Says why cond and uncond cannot run at once under other nodes' patches, if they cannot."""
    transformer_options = options["transformer_options"]
    wrappers = transformer_options.get("wrappers", {})
    inside = {
        key
        for kind in (WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL)
        for key, chain in wrappers.get(kind, {}).items()
        if chain
    }
    if (
        "model_function_wrapper" in options
        or inside - {KEY}
        or executor.idx + 1 < len(executor.wrappers)
    ):
        return "another node wraps the model, and may keep state between its calls"
    if transformer_options.get("patches"):
        return "a patch such as NAG needs both prompts in one call"
    return None


def split_conds(
    executor: WrapperExecutor,
    model: BaseModel,
    conds: list[list[Options] | None],
    x: torch.Tensor,
    sigma: torch.Tensor,
    options: Options,
) -> list[torch.Tensor]:
    """Runs cond and uncond in a lane each. It wraps CALC_COND_BATCH, which might batch them."""
    present = [index for index, cond in enumerate(conds) if cond is not None]
    remote = getattr(model, "remote", None)  # a guider may run a second model under these options
    if len(present) < 2 or remote is None or remote.arrangement.split is None:
        return executor(model, conds, x, sigma, options)
    is_asked_for, why = remote.settings.cfg_parallel, why_not(executor, options)
    loads = {sum(len(conds[index] or ()) for index in present[lane::2]) for lane in (0, 1)}
    if why or (len(loads) > 1 and not is_asked_for):
        note = f"cfg_parallel was left off, because {why}." if is_asked_for else None
        noted = {**options["transformer_options"], WHY_NOT_SPLIT: note}
        return executor(model, conds, x, sigma, {**options, "transformer_options": noted})
    # ComfyUI and ControlNets keep state, so a lane lets the other run only while it waits.
    turn = threading.Lock()

    @contextmanager
    def others_may_run() -> Iterator[None]:
        turn.release()
        try:
            yield
        finally:
            turn.acquire()

    def run_lane(lane: int) -> list[torch.Tensor]:
        own = [cond if index in present[lane::2] else None for index, cond in enumerate(conds)]
        transformer_options = {**options["transformer_options"], LANE: (lane, others_may_run)}
        with turn, torch.inference_mode():
            return executor(
                model, own, x, sigma, {**options, "transformer_options": transformer_options}
            )

    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(run_lane, 1)
        results = run_lane(0), second.result()
    return [results[index in present[1::2]][index] for index in range(len(conds))]
