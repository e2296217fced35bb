"""The workers for one list of devices. Any failure ends them all; the next prompt starts anew."""

import time
import weakref
from concurrent.futures import Future, wait
from functools import partial
from typing import ClassVar

import comfy.model_management

from ..transport.executor import Command, Executor, RankEnded, Result
from ..transport.local import LocalExecutor

SECONDS_FOR_THE_CAUSE = 0.5  # the first rank to complain may only have lost its peer
SECONDS_BETWEEN_CHECKS = 0.1


class WorkerError(RuntimeError):
    pass


class Workers:
    """One generation of processes."""

    def __init__(self, devices: tuple[str, ...], executor: Executor) -> None:
        self._devices, self._executor = devices, executor
        self._failures: dict[int, BaseException] = {}  # by rank, of any command

    @property
    def healthy(self) -> bool:
        return self._executor.is_alive() and not self._failures

    def close(self) -> None:
        self._executor.close()

    def submit(
        self, command: Command[Result], ranks: range | None = None
    ) -> dict[int, Future[Result]]:
        """Without waiting. A failure ends whichever command is waited for next."""
        futures = self._executor.submit(command, ranks or range(len(self._devices)))
        for rank, future in futures.items():
            future.add_done_callback(partial(_note_failure, self._failures, rank))
        return futures

    def run(
        self,
        command: Command[Result],
        timeout: float,
        ranks: range | None = None,
        interruptible: bool = True,
    ) -> list[Result]:
        """Every rank's result. After an interrupt they finish the command, and it is dropped."""
        deadline, futures = time.monotonic() + timeout, self.submit(command, ranks)
        while True:
            pending = wait(futures.values(), SECONDS_BETWEEN_CHECKS).not_done
            has_failed = self._failures or any(f.done() and f.exception() for f in futures.values())
            if not pending and not has_failed:
                return [future.result() for future in futures.values()]
            if has_failed:
                raise self._stop(self._cause())
            if time.monotonic() > deadline:
                silent = ", ".join(self._name(r) for r in futures if futures[r] in pending)
                raise self._stop(
                    f"{silent} gave no answer within {timeout:g} s, the loader's timeout"
                )
            if interruptible:
                comfy.model_management.throw_exception_if_processing_interrupted()

    def _name(self, rank: int) -> str:
        return f"rank {rank} ({self._devices[rank]})"

    def _cause(self) -> str:
        time.sleep(SECONDS_FOR_THE_CAUSE)
        failures = list(dict(self._failures).items())
        for rank, failure in failures:
            if isinstance(failure, RankEnded):
                return f"{self._name(rank)} ended ({failure})"
        rank, failure = failures[0]
        return f"{self._name(rank)} failed: {failure}"

    def _stop(self, cause: str) -> WorkerError:
        self.close()  # the others may be stuck in a collective
        return WorkerError(
            f"Sequence-Parallel Loader: {cause.rstrip('.')}. "
            "The workers were stopped, and the next prompt starts new ones."
        )


def _note_failure(failures: dict[int, BaseException], rank: int, future: Future[Result]) -> None:
    """No method of `Workers`, because a pending future would then keep the workers alive."""
    if failure := future.exception():
        failures.setdefault(rank, failure)


class Pool:
    _by_devices: ClassVar["weakref.WeakValueDictionary[tuple[str, ...], Pool]"] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self, devices: tuple[str, ...]) -> None:
        self.devices = devices
        self._workers: Workers | None = None

    @classmethod
    def of(cls, devices: tuple[str, ...]) -> "Pool":
        """Models on the same devices share a pool, which ends with the last of them."""
        return cls._by_devices.setdefault(devices, cls(devices))

    @property
    def running(self) -> Workers | None:
        return self._workers if self._workers is not None and self._workers.healthy else None

    def started(self) -> Workers:
        if self._workers is not None and not self._workers.healthy:
            self._workers.close()
        self._workers = self.running or Workers(self.devices, LocalExecutor(self.devices))
        return self._workers
