"""The executor whose workers are Ray actors. ray_driver.py stands between."""

import os
import pickle
import time
from concurrent.futures import wait
from functools import partial
from multiprocessing.connection import Connection

import comfy.model_management

from ... import cluster
from ...libraries import RAY
from ..device_lists import RAY_CPU
from ..worker.groups import Meeting
from .child import Channel
from .executor import Rank, RankFailed
from .local import ChannelExecutor

SECONDS_TO_START = 120


class RayExecutor(ChannelExecutor):
    def __init__(self, devices: tuple[str, ...]) -> None:
        super().__init__()
        RAY.check("Sequence-Parallel Loader, for devices on Ray,")
        cluster.address()
        kind = cluster.CPU if devices[0] == RAY_CPU else cluster.GPU
        wanted = cluster.Wanted(kind, len(devices) if len(devices) > 1 else None)
        driver = self._start("ray_driver", dict(os.environ))
        control = Channel(driver.accept, pickle.dumps(wanted), driver.end, pickle.loads)
        self._cleanups.append(control.close)
        try:
            self.ranks = tuple(Rank(place["device"], place["host"]) for place in _places(control))
            for _ in self.ranks:  # one at a time, so that they come in the driver's order
                connection = driver.accept()
                self._connect(
                    partial(_given, connection), lambda: "Ray lost its process or its host"
                )
        except BaseException:
            self.close()
            raise
        self.meeting = Meeting(tuple(str(rank.host) for rank in self.ranks))


def _given(connection: Connection) -> Connection:
    return connection


def _places(control: Channel) -> list[dict[str, str]]:
    answer, deadline = control.submit(b"start"), time.monotonic() + SECONDS_TO_START
    while wait([answer], 0.1).not_done:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if time.monotonic() > deadline:
            raise cluster.ClusterError(f"Ray started no workers within {SECONDS_TO_START} s.")
    try:
        return list(answer.result())
    except RankFailed as failure:
        raise cluster.ClusterError(f"Sequence-Parallel Loader: {failure}") from None
