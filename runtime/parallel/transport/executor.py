"""How the host runs commands in a set of workers, wherever those are."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, TypeVar

from ..worker.groups import Meeting
from ..worker.worker import Worker

Result = TypeVar("Result")
# It is pickled, so it is a `functools.partial` of a method of `Worker`.
Command = Callable[[Worker], Result]


@dataclass(frozen=True)
class Rank:
    device: str
    host: str | None = None  # the machine's address, in a cluster

    def __str__(self) -> str:
        return f"{self.device} on {self.host}" if self.host else self.device


class RankFailed(Exception):
    """A worker's command raised an error. The text says which."""


class RankEnded(RankFailed):
    """A worker is gone. The text says how it ended."""


class Executor(Protocol):
    ranks: tuple[Rank, ...]  # those of one machine stand together
    meeting: Meeting

    def submit(self, command: Command[Result], ranks: Iterable[int]) -> dict[int, Future[Result]]:
        """Returns a future for each rank at once. Each rank runs its commands in order."""

    def silence(self, rank: int) -> float:
        """Returns the seconds for which a rank with a command has given no sign of life."""

    def is_alive(self) -> bool:
        """Returns whether every worker is still there."""

    def close(self) -> None:
        """Ends the workers, however stuck they are."""
