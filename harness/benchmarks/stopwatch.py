"""Wall-clock times that can tell 1% apart on a machine whose speed drifts by more.

The variants sample in lockstep, one step each in turn, so that all of them meet the same drift.
"""

import random
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from threading import Semaphore
from typing import Any

import numpy as np
import torch

from ..demo.sampling import sample

Sampling = Callable[[Callable[..., None]], Any]  # samples, given the sampler's callback


class _Turns:
    """A sampling in a thread of its own, which runs only from one callback to the next."""

    def __init__(
        self, sampling: Sampling, threads: ThreadPoolExecutor, wait: Callable[[], None]
    ) -> None:
        self.laps: list[float] = []
        self.finished = self._is_cancelled = False
        self._go, self._paused, self._wait = Semaphore(0), Semaphore(0), wait
        self.result = threads.submit(self._run, sampling)

    def _run(self, sampling: Sampling) -> None:
        self._begin_lap()
        try:
            sampling(self._callback)
        finally:
            self.finished = True
            self._end_lap()

    def _callback(self, *_: Any) -> None:
        self._end_lap()
        self._begin_lap()

    def _begin_lap(self) -> None:
        self._go.acquire()
        if self._is_cancelled:
            raise CancelledError
        self._started = time.perf_counter()

    def _end_lap(self) -> None:
        self._wait()
        self.laps.append(time.perf_counter() - self._started)
        self._paused.release()

    def take_turn(self) -> None:
        self._go.release()
        self._paused.acquire()

    def cancel(self) -> None:
        self._is_cancelled = True
        self._go.release()


def speedups(
    variants: Mapping[str, Sampling], rounds: int, wait: Callable[[], None]
) -> dict[str, float]:
    """Returns each sampling's speed-up over the first, with set-up and finish included.

    A step counts by the median, over the rounds, of its time relative to the first sampling's.
    `wait` returns when the device has finished.
    """
    laps: dict[str, list[list[float]]] = {name: [] for name in variants}
    order = random.Random(0)
    for _ in range(rounds):
        with ThreadPoolExecutor(len(variants)) as threads:
            runs = {name: _Turns(sampling, threads, wait) for name, sampling in variants.items()}
            try:
                while pending := [run for run in runs.values() if not run.finished]:
                    for run in order.sample(pending, len(pending)):
                        run.take_turn()
            finally:  # After Ctrl+C, the threads would wait for their turns for ever.
                for run in runs.values():
                    run.cancel()
        for name, run in runs.items():
            run.result.result()
            laps[name].append(run.laps)
    base = np.array(next(iter(laps.values())))
    shares = np.median(base, axis=0) / np.median(base, axis=0).sum()
    return {name: 1 / float(shares @ np.median(each / base, axis=0)) for name, each in laps.items()}


def sampling_of(model: Any, latent: torch.Tensor, steps: int) -> Sampling:
    return lambda callback: sample(model, latent, steps, callback=callback)
