"""Wall-clock times that can tell 1% apart on a machine that is not perfectly quiet."""

import logging
import random
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

from ...nodes.runtime.clock import HostClock

Job = Callable[[Callable[..., None]], Any]  # samples, given the sampler's callback


def _laps(job: Job, clock: HostClock) -> list[float]:
    clock.wait()
    marks = [clock.mark()]
    job(lambda *_: marks.append(clock.mark()))
    marks.append(clock.mark())
    clock.wait()
    return [clock.milliseconds(start, end) for start, end in pairwise(marks)]


def best_times(jobs: Mapping[str, Job], rounds: int, clock: HostClock) -> dict[str, float]:
    """Milliseconds for each job: the sum of each step's fastest time, set-up and finish included.

    The jobs take turns in a shuffled order, so that none has the quiet moments to itself.
    """
    laps: dict[str, list[list[float]]] = {name: [] for name in jobs}
    order = random.Random(0)
    logging.getLogger("slipstream").addHandler(logging.NullHandler())
    logging.getLogger("slipstream").propagate = False
    for _ in range(rounds):
        for name in order.sample(list(jobs), len(jobs)):
            laps[name].append(_laps(jobs[name], clock))
    return {name: sum(map(min, zip(*runs, strict=True))) for name, runs in laps.items()}
