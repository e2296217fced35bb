"""A child process of ComfyUI, and the host's end of a connection to it."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from ... import launch
from ..weights.locations import COMFYUI_FOLDER
from . import link, start_worker
from .executor import RankEnded, RankFailed
from .pickling import decode

PACK_NAME = launch.__name__.removesuffix(".runtime.launch")
PACK_FOLDER = Path(launch.__file__).parents[1]


class ChildProcess:
    """A process that runs `serve` of the module `loop`, and connects by a socket or named pipe."""

    def __init__(self, loop: str, environment: dict[str, str]) -> None:
        key = os.urandom(32)
        self._listener = Listener(authkey=key)
        environment = environment | {link.ADDRESS: str(self._listener.address), link.KEY: key.hex()}
        started: Future[subprocess.Popen[bytes]] = Future()
        threading.Thread(target=self._keep, args=(loop, environment, started), daemon=True).start()
        self._process = started.result()

    def _keep(
        self, loop: str, environment: dict[str, str], started: Future[subprocess.Popen[bytes]]
    ) -> None:
        """Starts the child and waits for it, as Linux ends it with the thread that started it."""
        python = [sys.executable, "-s"] if sys.flags.no_user_site else [sys.executable]
        script = [start_worker.__file__, loop, PACK_NAME, PACK_FOLDER, COMFYUI_FOLDER]
        with self._listener, suppress(OSError):
            try:
                process = subprocess.Popen(
                    [*python, launch.__file__, str(os.getpid()), *map(str, script)],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # the console's; standard output may be a program's result
                )
            except OSError as error:
                started.set_exception(error)
                return
            started.set_result(process)
            process.wait()
            Client(self._listener.address).close()  # wakes whoever still waits in `accept`

    def accept(self) -> Connection:
        return self._listener.accept()

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def end(self) -> str:
        """Kills it unless it has ended, and says how it ended."""
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # a driver call can hold a process for a while
            self._process.wait(10)
        code = self._process.returncode
        return "killed, perhaps for lack of memory" if code == -9 else f"exit code {code}"


class Channel:
    """Sends requests in turn, from a daemon thread so that a frozen worker cannot block exit."""

    def __init__(
        self,
        connect: Callable[[], Connection],
        greeting: bytes,
        how_it_ended: Callable[[], str],
        read: Callable[[bytes], Any] = decode,
    ) -> None:
        self._requests: SimpleQueue[tuple[bytes, Future[Any]] | None] = SimpleQueue()
        self._how_it_ended, self._read = how_it_ended, read
        self._heard: float | None = time.monotonic()  # None while it has nothing to do
        threading.Thread(target=self._serve, args=(connect, greeting), daemon=True).start()

    def submit(self, message: bytes) -> Future[Any]:
        future: Future[Any] = Future()
        self._requests.put((message, future))
        return future

    def silence(self) -> float:
        heard = self._heard
        return 0.0 if heard is None else time.monotonic() - heard

    def close(self) -> None:
        self._requests.put(None)

    def _serve(self, connect: Callable[[], Connection], greeting: bytes) -> None:
        connection = None
        with suppress(OSError, EOFError, AuthenticationError):  # the first command reports it
            connection = connect()
            connection.send_bytes(greeting)
        for message, future in iter(self._requests.get, None):
            try:
                future.set_result(self._exchange(connection, message))
            except RankFailed as failure:
                future.set_exception(failure)
        if connection is not None:
            connection.close()

    def _exchange(self, connection: Connection | None, message: bytes) -> object:
        reply, self._heard = link.HEARTBEAT, time.monotonic()
        try:
            if connection is None:
                raise EOFError
            connection.send_bytes(message)
            while (reply := connection.recv_bytes()) == link.HEARTBEAT:
                self._heard = time.monotonic()
        except (EOFError, OSError):
            raise RankEnded(self._how_it_ended()) from None
        finally:
            self._heard = None
        try:
            result, error = self._read(reply)
        except Exception as failure:  # unpickling may raise anything
            raise RankFailed(f"its answer is unreadable ({failure!r})") from None
        if error is not None:
            raise RankFailed(error)
        return result
