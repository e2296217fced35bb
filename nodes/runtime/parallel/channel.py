"""The control channel to one worker. All that the pool knows of processes and pipes is here."""

import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import comfy.cli_args

from . import wire

# Called with each message from the worker, and with None when it has gone.
Receiver = Callable[[bytes | None], None]


class Channel(Protocol):
    def send(self, message: bytes) -> None:
        """Never blocks, and keeps the order."""

    def close(self) -> str:
        """Ends the worker, however stuck it is. Returns how it ended."""


class LocalChannel:
    """A child process, spoken to over its standard input and output."""

    def __init__(self, environment: dict[str, str], receive: Receiver) -> None:
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        started: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_read, args=(environment, started, receive), daemon=True).start()
        self._process = started.get()
        if isinstance(self._process, OSError):
            raise self._process
        # From a thread, because a frozen worker stops reading and the pipe fills.
        threading.Thread(target=_write, args=(self._process, self._outbox), daemon=True).start()

    def send(self, message: bytes) -> None:
        self._outbox.put(message)

    def close(self) -> str:
        self._outbox.put(None)
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # a driver call can hold a process for a while
            self._process.wait(10)
        code = self._process.returncode
        return "killed, perhaps for lack of memory" if code == -9 else f"exit code {code}"


def _read(
    environment: dict[str, str], started: "queue.SimpleQueue[Any]", receive: Receiver
) -> None:
    # Started here, because Linux ties a worker's death signal to the thread that started it.
    here = Path(__file__)
    pack_name = __name__.removesuffix(".nodes.runtime.parallel.channel")
    comfyui = Path(comfy.cli_args.__file__).parents[1]
    arguments = [
        here.with_name("start_worker.py"),
        os.getpid(),
        pack_name,
        here.parents[3],
        comfyui,
    ]
    try:
        process: Any = subprocess.Popen(
            [sys.executable, *["-s"] * sys.flags.no_user_site, *map(str, arguments)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
    except OSError as error:
        started.put(error)
        return
    started.put(process)
    with process.stdout:
        while (message := wire.read_frame(process.stdout)) is not None:
            receive(message)
    receive(None)


def _write(process: Any, outbox: "queue.SimpleQueue[bytes | None]") -> None:
    with suppress(OSError), process.stdin:  # the reader reports a worker's end
        while (message := outbox.get()) is not None:
            wire.write_frame(process.stdin, message)
