"""How the host runs commands in a set of workers, wherever those are."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Protocol, TypeVar

from ..worker.worker import Worker

Result = TypeVar("Result")
# It is pickled, so it is a `functools.partial` of a method of `Worker`.
Command = Callable[[Worker], Result]


class RankFailed(Exception):
    """A worker's command raised an error. The text says which."""


class RankEnded(RankFailed):
    """A worker is gone. The text says how it ended."""


class Executor(Protocol):
    def submit(self, command: Command[Result], ranks: Iterable[int]) -> dict[int, Future[Result]]:
        """A future for each rank. It never blocks, and each rank runs its commands in order."""

    def is_alive(self) -> bool:
        """Whether every worker is still there."""

    def close(self) -> None:
        """Ends the workers, however stuck they are."""
