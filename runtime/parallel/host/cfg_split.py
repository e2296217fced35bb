"""CFG parallel: cond and uncond at the same time, each on half of the workers."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from comfy.model_base import BaseModel
from comfy.patcher_extension import WrapperExecutor

from ...options import Options
from .remote_calls import LANE


def split_conds(
    executor: WrapperExecutor,
    model: BaseModel,
    conds: list[list[Options] | None],
    x: torch.Tensor,
    sigma: torch.Tensor,
    options: Options,
) -> list[torch.Tensor]:
    """A CALC_COND_BATCH wrapper, because ComfyUI may or may not batch the two by itself."""
    present = [index for index, cond in enumerate(conds) if cond is not None]
    remote = getattr(model, "remote", None)  # a guider may run a second model under these options
    if len(present) < 2 or remote is None or remote.split is None:
        return executor(model, conds, x, sigma, options)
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
