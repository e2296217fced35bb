"""Where a batch's runs go. A run whose folder has its run.json is done, so a batch resumes."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ..api.client import Client, Prompt
from ..runner import RESULT_FILE, run_prompt

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Task:
    prompt: Prompt
    timeout: float
    every_node: bool = False
    warms_up: bool = False  # a server's first such task runs once unmeasured


class Servers(Protocol):
    @property
    def object_info(self) -> dict[str, Any]: ...

    @property
    def devices(self) -> list[str]:
        """The names of the devices that one server has."""

    def run(self, task: Task, folder: Path) -> None:
        """Runs the task and saves its results in `folder`, unless that holds a finished run."""

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Works on enough items at a time to keep every server busy."""


def hash_of(prompt: Prompt) -> str:
    """Names a folder, so that a changed workflow runs again."""
    return hashlib.sha256(json.dumps(prompt, sort_keys=True).encode()).hexdigest()[:8]


def is_done(folder: Path) -> bool:
    return (folder / RESULT_FILE).is_file()


class OneServer:
    def __init__(self, client: Client) -> None:
        self.client, self._is_warm = client, False

    @property
    def object_info(self) -> dict[str, Any]:
        return self.client.object_info

    @property
    def devices(self) -> list[str]:
        return [device["name"] for device in self.client.system["devices"]]

    def run(self, task: Task, folder: Path) -> None:
        if is_done(folder):
            return
        shutil.rmtree(folder, ignore_errors=True)  # one that was cut short
        if task.warms_up and not self._is_warm:
            self.client.execute(task.prompt, task.timeout)
            self._is_warm = True
        run_prompt(self.client, task.prompt, folder, task.timeout, every_node=task.every_node)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        return map(function, items)
