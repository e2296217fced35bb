"""The workers for one list of devices, which every model and VAE on those devices shares."""

import weakref
from itertools import count
from typing import ClassVar

from ..transport.local import LocalExecutor
from .workers import Workers


class Pool:
    _by_devices: ClassVar["weakref.WeakValueDictionary[tuple[str, ...], Pool]"] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self, devices: tuple[str, ...]) -> None:
        self.devices, self.numbers = devices, count()  # of the files that are opened in it
        self._workers: Workers | None = None

    @classmethod
    def of(cls, devices: tuple[str, ...]) -> "Pool":
        """It ends with the last of its models."""
        return cls._by_devices.setdefault(devices, cls(devices))

    def running(self, timeout: float) -> Workers | None:
        return self._workers if self._workers and self._workers.is_healthy(timeout) else None

    def started(self, timeout: float) -> Workers:
        if workers := self.running(timeout):
            return workers
        if self._workers:
            self._workers.close()
        self._workers = Workers(LocalExecutor(self.devices))
        return self._workers
