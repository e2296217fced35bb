"""The executor whose workers are child processes of ComfyUI."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import comfy.cli_args
import torch

from ... import launch
from ..worker.startup import Startup
from . import start_worker
from .executor import Command, RankEnded, RankFailed, Result
from .pickling import decode, encode


class LocalExecutor:
    def __init__(self, devices: tuple[str, ...]) -> None:
        self._processes: list[WorkerProcess] = []
        folder = tempfile.TemporaryDirectory(prefix="slipstream-", ignore_cleanup_errors=True)
        self._finalizer = weakref.finalize(self, _close, self._processes, folder)
        flags, store = vars(comfy.cli_args.args), os.path.join(folder.name, "store")
        for rank in range(len(devices)):
            startup = Startup(rank, devices, flags, store)
            self._processes.append(WorkerProcess(_environment(devices, rank), encode(startup)))

    def submit(self, command: Command[Result], ranks: Iterable[int]) -> dict[int, Future[Result]]:
        message = encode(command)
        return {rank: self._processes[rank].submit(message) for rank in ranks}

    def is_alive(self) -> bool:
        return self._finalizer.alive and all(process.is_alive() for process in self._processes)

    def close(self) -> None:
        self._finalizer()


class WorkerProcess:
    """Served by a daemon thread: ThreadPoolExecutor would wait at exit for a frozen worker."""

    def __init__(self, environment: dict[str, str], startup: bytes) -> None:
        self._requests: SimpleQueue[tuple[bytes, Future[Any]] | None] = SimpleQueue()
        started: Future[subprocess.Popen[bytes]] = Future()
        arguments = (environment, startup, started)
        threading.Thread(target=self._serve, args=arguments, daemon=True).start()
        self._process = started.result()

    def submit(self, message: bytes) -> Future[Any]:
        future: Future[Any] = Future()
        self._requests.put((message, future))
        return future

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._requests.put(None)
        _kill(self._process)

    def _serve(
        self, environment: dict[str, str], startup: bytes, started: Future[subprocess.Popen[bytes]]
    ) -> None:
        try:  # in this thread, because Linux ends a worker with the thread that started it
            process, connection = _start(environment)
        except OSError as error:
            started.set_exception(error)
            return
        started.set_result(process)
        with connection:
            with suppress(OSError):  # the first command reports a worker that is gone
                connection.send_bytes(startup)
            for message, future in iter(self._requests.get, None):
                try:
                    future.set_result(_exchange(process, connection, message))
                except RankFailed as failure:
                    future.set_exception(failure)


def _exchange(process: subprocess.Popen[bytes], connection: Connection, message: bytes) -> object:
    try:
        connection.send_bytes(message)
        reply = connection.recv_bytes()
    except (EOFError, OSError):
        _kill(process)
        code = process.returncode
        how = "killed, perhaps for lack of memory" if code == -9 else f"exit code {code}"
        raise RankEnded(how) from None
    try:
        result, error = decode(reply)
    except Exception as failure:  # unpickling may raise anything
        raise RankFailed(f"its answer is unreadable ({failure!r})") from None
    if error is not None:
        raise RankFailed(error)
    return result


def _start(environment: dict[str, str]) -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = multiprocessing.Pipe()
    pack_name = launch.__name__.removesuffix(".runtime.launch")
    pack_folder, comfyui = (Path(str(m.__file__)).parents[1] for m in (launch, comfy.cli_args))
    python = [sys.executable, "-s"] if sys.flags.no_user_site else [sys.executable]
    script = [start_worker.__file__, theirs.fileno(), pack_name, pack_folder, comfyui]
    with theirs:
        process = subprocess.Popen(
            [*python, launch.__file__, str(os.getpid()), *map(str, script)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=2,  # the console's; standard output may be a program's result
            pass_fds=[theirs.fileno()],
        )
    return process, ours


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # a driver call can hold a process for a while
        process.wait(10)


def _close(processes: list[WorkerProcess], folder: tempfile.TemporaryDirectory[str]) -> None:
    for process in processes:
        process.close()
    folder.cleanup()


def _environment(devices: tuple[str, ...], rank: int) -> dict[str, str]:
    environment = dict(os.environ)
    environment["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // len(devices)))
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if len(set(devices)) < len(devices):
        environment["NCCL_HOSTID"] = f"slipstream-{rank}"  # NCCL refuses one host's GPU twice
    return environment
