"""CFG parallel: cond and uncond at the same time, each on half of the workers."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from .remote import LANE, remote_of


def split_conds(
    executor: Any,
    model: Any,
    conds: list[Any],
    x: torch.Tensor,
    sigma: torch.Tensor,
    options: dict[str, Any],
) -> Any:
    """A CALC_COND_BATCH wrapper, because ComfyUI may or may not batch the two by itself."""
    present = [index for index, cond in enumerate(conds) if cond is not None]
    remote = remote_of(model)
    if len(present) < 2 or remote is None or remote.split is None:
        return executor(model, conds, x, sigma, options)
    # ComfyUI and ControlNets keep state, so a lane lets the other run only while it waits.
    turn = threading.Lock()

    @contextmanager
    def waiting() -> Iterator[None]:
        turn.release()
        try:
            yield
        finally:
            turn.acquire()

    def run_lane(lane: int) -> Any:
        own = [cond if index in present[lane::2] else None for index, cond in enumerate(conds)]
        transformer_options = {**options["transformer_options"], LANE: (lane, waiting)}
        with turn, torch.inference_mode():
            return executor(
                model, own, x, sigma, {**options, "transformer_options": transformer_options}
            )

    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(run_lane, 1)
        results = run_lane(0), second.result()
    return [results[index in present[1::2]][index] for index in range(len(conds))]
