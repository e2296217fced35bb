"""One generation of workers. A failure ends them all, unless it was only a mistake in the job."""

import re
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
SECONDS_FOR_THE_OTHERS = 3.0  # A mistake in the job stops every rank at about the same time.
SECONDS_BETWEEN_CHECKS = 0.1
# After such an error, a process cannot be trusted with another command.
OF_THE_DEVICE = re.compile(r"CUDA error|HIP error|NCCL|gloo|DistBackend|MemoryError")
MODEL_LOADER, VAE_LOADER = "Sequence-Parallel Loader", "Parallel VAE Loader"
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
        self._awaited: set[Future[Any]] = set()  # The threads that wait for these judge them.
        self._cause = ""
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
        node: str | None = None,
    ) -> list[Result]:
        """Waits for every rank's result. After an interrupt the ranks still finish the command.

        A command that a user's mistake can fail, and that leaves nothing half done, names the
        `node` to blame. If every rank fails it alike, none is stuck, and the workers stay.
        """
        with self._lock:
            futures = self.submit(command, max(timeout, LEAST_LOADING_SECONDS * loads), ranks)
            self._awaited.update(futures)
        try:
            while True:
                pending = wait(futures, SECONDS_BETWEEN_CHECKS).not_done
                if self._failures(futures):
                    raise self._error(futures, node)
                if not pending:
                    self._least_silence = LEAST_SILENCE
                    return [future.result() for future in futures]
                if cause := self._silent(timeout):
                    raise self._stop(f"{cause}, the loader's timeout", node)
                if interruptible:
                    comfy.model_management.throw_exception_if_processing_interrupted()
        finally:
            self._awaited.difference_update(futures)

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

    def _failures(self, own: Sequence[Future[Any]] = ()) -> list[tuple[int, BaseException]]:
        """Leaves out the commands that another thread waits for."""
        sent = (
            each for each in self._sent if each.future in own or each.future not in self._awaited
        )
        done = (each for each in sent if each.future.done())
        return [(each.rank, error) for each in done if (error := each.future.exception())]

    def _silent(self, timeout: float) -> str | None:
        waiting = [sent for sent in self._sent if not sent.future.done()]
        limit = max(timeout, self._least_silence)
        late = [sent for sent in waiting if time.monotonic() > sent.deadline]
        frozen = [sent for sent in waiting if self.executor.silence(sent.rank) > limit]
        if not (frozen or late):
            return None
        names = ", ".join(dict.fromkeys(self._name(sent.rank) for sent in frozen or late))
        return f"{names} gave no answer within {limit if frozen else late[0].allowed:g} s"

    def _error(self, own: list[Future[Any]], node: str | None) -> WorkerError:
        rank, first = self._failures(own)[0]
        may_be_a_mistake = node and not isinstance(first, RankEnded)
        if may_be_a_mistake and not OF_THE_DEVICE.search(str(first)):
            wait(own, SECONDS_FOR_THE_OTHERS)
            # The ranks' shares differ in size, and so do the numbers in their errors.
            said = {re.sub(r"\d+", "", str(each.done() and each.exception())) for each in own}
            if len(said) == 1 and not self._failures():
                with self._lock:
                    self._sent = [sent for sent in self._sent if sent.future not in own]
                return WorkerError(f"{node}: {str(first).removeprefix('ValueError: ')}")
        else:
            time.sleep(SECONDS_FOR_THE_CAUSE)
        for ended, failure in self._failures(list(self._awaited)):
            if isinstance(failure, RankEnded):
                return self._stop(f"{self._name(ended)} ended ({failure})", node)
        return self._stop(f"{self._name(rank)} failed: {first}", node)

    def _stop(self, cause: str, node: str | None) -> WorkerError:
        self._cause = self._cause or cause  # The other lane sees only that its workers have ended.
        self.close()  # the others may be stuck in a collective
        return WorkerError(
            f"{node or MODEL_LOADER}: {self._cause.rstrip('.')}. "
            "The workers were stopped, and the next prompt starts new ones."
        )
