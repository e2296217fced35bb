"""One generation of workers. Any failure ends them all; the next prompt starts anew."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import comfy.model_management

from ...cluster import file_identity
from ..layout import Layout
from ..transport.executor import Command, Executor, RankEnded, Result
from ..weights.locations import portable_path
from ..worker.worker import Worker

SECONDS_FOR_THE_CAUSE = 0.5  # the first rank to complain may only have lost its peer
SECONDS_BETWEEN_CHECKS = 0.1
LEAST_LOADING_SECONDS = 900.0  # a slow disk is no frozen worker, while its heartbeat goes on
# An import can hold up the heartbeat, and a worker that starts imports much.
LEAST_SILENCE, LEAST_SILENCE_AT_START = 5.0, 60.0


class WorkerError(RuntimeError):
    pass


@dataclass(frozen=True)
class Sent:
    """A command sent to a rank. It is watched even after an interrupt, when nobody waits for it."""

    rank: int
    future: Future[Any]
    allowed: float
    deadline: float


class Workers:
    def __init__(self, executor: Executor) -> None:
        self.executor, self.ranks, self._meeting = executor, executor.ranks, executor.meeting
        self._sent: list[Sent] = []  # unanswered or failed
        self._lock = threading.RLock()  # two lanes ask at once, and a finalizer may come between
        self._joined: set[Layout] = set()
        self._least_silence = LEAST_SILENCE_AT_START

    def is_healthy(self, timeout: float) -> bool:
        return self.executor.is_alive() and not self._failures() and not self._silent(timeout)

    def close(self) -> None:
        self.executor.close()

    def submit(
        self,
        command: Command[Result] | list[Command[Result]],
        allowed: float,
        ranks: Sequence[int] | None = None,
    ) -> list[Future[Result]]:
        """Sends a command without waiting. If it fails, the next command that is waited for raises.

        A list has a command for each rank, from the first on.
        """
        futures: dict[int, Future[Result]] = {}
        if isinstance(command, list):
            for rank, own in enumerate(command):
                futures |= self.executor.submit(own, [rank])
        else:
            futures = self.executor.submit(command, ranks or range(len(self.ranks)))
        deadline = time.monotonic() + allowed
        with self._lock:
            self._sent = [
                *(sent for sent in self._sent if not sent.future.done() or sent.future.exception()),
                *(Sent(rank, future, allowed, deadline) for rank, future in futures.items()),
            ]
        return list(futures.values())

    def run(
        self,
        command: Command[Result] | list[Command[Result]],
        timeout: float,
        ranks: Sequence[int] | None = None,
        interruptible: bool = True,
        loads: bool = False,
    ) -> list[Result]:
        """Waits for every rank's result. After an interrupt the ranks still finish the command."""
        futures = self.submit(command, max(timeout, LEAST_LOADING_SECONDS * loads), ranks)
        while True:
            pending = wait(futures, SECONDS_BETWEEN_CHECKS).not_done
            if self._failures() or any(f.done() and f.exception() for f in futures):
                raise self._stop(self._cause())
            if not pending:
                self._least_silence = LEAST_SILENCE
                return [future.result() for future in futures]
            if cause := self._silent(timeout):
                raise self._stop(f"{cause}, the loader's timeout")
            if interruptible:
                comfy.model_management.throw_exception_if_processing_interrupted()

    def join(self, layout: Layout, timeout: float) -> None:
        """Makes the process groups that the layout needs."""
        if layout.lane_size > 1 and layout not in self._joined:
            if not (self._meeting.file or self._meeting.port):
                listen = partial(Worker.listen, meeting=self._meeting)
                self._meeting = replace(self._meeting, port=self.run(listen, timeout, [0])[0])
            join = partial(Worker.join, meeting=self._meeting, layout=layout)
            self.run(join, timeout, loads=True)
            self._joined.add(layout)

    def check_file(self, path: str, timeout: float) -> None:
        """Raises unless every machine of a cluster has the file that ComfyUI's machine has."""
        first_ranks = {r.host: n for n, r in reversed(list(enumerate(self.ranks))) if r.host}
        if not first_ranks:
            return
        with ThreadPoolExecutor(1) as thread:
            reading = thread.submit(file_identity, path)
            command = partial(Worker.file_identity, path=portable_path(path))
            found = self.run(command, timeout, list(first_ranks.values()), loads=True)
        for host, (place, identity) in zip(first_ranks, found, strict=True):
            if identity != reading.result():
                state = f"there it is {identity}" if identity else "there is no such file"
                raise ValueError(
                    f"The host {host} needs the same file at {place}, but {state}, and here it is "
                    f"{reading.result()}. Copy the file to that host."
                )

    def _name(self, rank: int) -> str:
        return f"rank {rank} ({self.ranks[rank]})"

    def _failures(self) -> list[tuple[int, BaseException]]:
        done = (sent for sent in self._sent if sent.future.done())
        return [(sent.rank, error) for sent in done if (error := sent.future.exception())]

    def _silent(self, timeout: float) -> str | None:
        waiting = [sent for sent in self._sent if not sent.future.done()]
        limit = max(timeout, self._least_silence)
        late = [sent for sent in waiting if time.monotonic() > sent.deadline]
        frozen = [sent for sent in waiting if self.executor.silence(sent.rank) > limit]
        if not (frozen or late):
            return None
        names = ", ".join(dict.fromkeys(self._name(sent.rank) for sent in frozen or late))
        return f"{names} gave no answer within {limit if frozen else late[0].allowed:g} s"

    def _cause(self) -> str:
        first = self._failures()[0]
        time.sleep(SECONDS_FOR_THE_CAUSE)
        for rank, failure in self._failures():
            if isinstance(failure, RankEnded):
                return f"{self._name(rank)} ended ({failure})"
        return f"{self._name(first[0])} failed: {first[1]}"

    def _stop(self, cause: str) -> WorkerError:
        self.close()  # the others may be stuck in a collective
        return WorkerError(
            f"Sequence-Parallel Loader: {cause.rstrip('.')}. "
            "The workers were stopped, and the next prompt starts new ones."
        )
