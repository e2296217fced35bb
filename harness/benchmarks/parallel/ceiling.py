"""Measures the ceiling on a speed-up, with processes that do equal work and exchange nothing."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ....runtime.parallel.device_lists import DEFAULT_TIMEOUT
from ....runtime.parallel.host.workers import Workers
from ..stopwatch import Sampling


@cache
def _prepared(make: Callable[..., Callable[[], object]], *args: Any) -> Callable[[], object]:
    return make(*args)


def _in_worker(make: Callable[..., Callable[[], object]], args: tuple[Any, ...], _: object) -> None:
    _prepared(make, *args)()


def in_every_worker(
    workers: Workers, laps: int, make: Callable[..., Callable[[], object]], *args: Any
) -> Sampling:
    """A job whose every lap runs what `make(*args)` gave, in all workers at once.

    Its speed against one process, times the number of workers, is the ceiling.
    """

    command = partial(_in_worker, make, args)
    return in_this_process(laps, lambda: workers.run(command, DEFAULT_TIMEOUT))


def in_this_process(laps: int, work: Callable[[], object]) -> Sampling:
    def sampling(callback: Callable[..., None]) -> None:
        for _ in range(laps):
            work()
            callback()

    return sampling
