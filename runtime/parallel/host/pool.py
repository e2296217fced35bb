"""The workers for one list of devices, which every model and VAE on those devices shares."""

import gc
import threading
import weakref
from collections.abc import MutableMapping
from functools import partial
from itertools import count
from typing import ClassVar

from ...reporting.events import prompt_server
from ..device_lists import is_on_ray
from ..transport.local import LocalExecutor
from ..transport.on_ray import RayExecutor
from ..worker.worker import Worker
from .workers import LEAST_LOADING_SECONDS, Workers

SECONDS_UNTIL_RELEASE = 2.0


class Pool:
    _by_devices: ClassVar[MutableMapping[tuple[str, ...], "Pool"]] = weakref.WeakValueDictionary()

    def __init__(self, devices: tuple[str, ...]) -> None:
        self.devices, self._numbers = devices, count()
        self._workers: Workers | None = None
        self._in_use: set[int] = set()
        self._lock = threading.RLock()

    @classmethod
    def of(cls, devices: tuple[str, ...]) -> "Pool":
        """Returns the shared pool for these devices, which ends with the last of its models."""
        return cls._by_devices.setdefault(devices, cls(devices))

    def new_number(self, owner: object) -> int:
        """Numbers a model or a VAE, which the workers then keep open as long as `owner` lives."""
        number = next(self._numbers)
        weakref.finalize(owner, self._forget, number).atexit = False
        return number

    def _forget(self, number: int) -> None:
        if workers := self.running(LEAST_LOADING_SECONDS):
            workers.submit(partial(Worker.forget, model=number), LEAST_LOADING_SECONDS)
        self.release(number)

    def running(self, timeout: float) -> Workers | None:
        return self._workers if self._workers and self._workers.is_healthy(timeout) else None

    def started(self, number: int, timeout: float) -> Workers:
        """Returns healthy workers, started if need be, which stay until `number` is released."""
        with self._lock:
            self._in_use.add(number)
            if workers := self.running(timeout):
                return workers
            if self._workers:
                self._workers.close()
            executor = RayExecutor if is_on_ray(self.devices) else LocalExecutor
            if executor is RayExecutor:
                self._close_unused_pools()
            self._workers = Workers(executor(self.devices))
            return self._workers

    @classmethod
    def _close_unused_pools(cls) -> None:
        """Closes idle pools on Ray, whose workers may hold the devices that a new pool needs."""
        gc.collect()
        for pool in list(cls._by_devices.values()):
            if is_on_ray(pool.devices) and pool._workers and not pool._in_use:
                pool._workers.close()

    def release(self, number: int) -> None:
        """Marks a model as idle. An idle pool on Ray soon closes, to free the cluster's devices."""
        self._in_use.discard(number)
        if is_on_ray(self.devices) and not self._in_use:
            timer = threading.Timer(SECONDS_UNTIL_RELEASE, self._close_if_unused, [number])
            timer.daemon = True
            timer.start()

    def _close_if_unused(self, number: int) -> None:
        """Closes idle workers, but not during a prompt, which may soon load another model."""
        server = prompt_server()
        with self._lock:
            if server and server.prompt_queue.get_tasks_remaining():
                self.release(number)
            elif self._workers and not self._in_use:
                self._workers.close()
