"""The executor whose workers are child processes of ComfyUI."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection

import comfy.cli_args
import torch

from ..worker.groups import Meeting
from ..worker.startup import Startup
from .child import Channel, ChildProcess
from .executor import Command, Rank, Result
from .pickling import encode

ALLOCATOR_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


class ChannelExecutor:
    """Reaches each rank over a channel to a child process."""

    ranks: tuple[Rank, ...]

    def __init__(self) -> None:
        self._processes: list[ChildProcess] = []
        self._channels: list[Channel] = []
        self._cleanups: list[Callable[[], object]] = []
        self._finalizer = weakref.finalize(self, _run_all, self._cleanups)

    def _start(self, loop: str, environment: dict[str, str]) -> ChildProcess:
        self._processes.append(process := ChildProcess(loop, environment))
        self._cleanups.append(process.end)
        return process

    def _connect(self, connect: Callable[[], Connection], how_it_ended: Callable[[], str]) -> None:
        """Opens the channel to the next rank that has none, and sends its start-up settings."""
        number = len(self._channels)
        rank, flags = self.ranks[number], vars(comfy.cli_args.args)
        startup = Startup(number, rank.device, sum(r.host == rank.host for r in self.ranks), flags)
        self._channels.append(Channel(connect, encode(startup), how_it_ended))
        self._cleanups.append(self._channels[-1].close)

    def submit(self, command: Command[Result], ranks: Iterable[int]) -> dict[int, Future[Result]]:
        message = encode(command)
        return {rank: self._channels[rank].submit(message) for rank in ranks}

    def silence(self, rank: int) -> float:
        return self._channels[rank].silence()

    def is_alive(self) -> bool:
        return self._finalizer.alive and all(process.is_alive() for process in self._processes)

    def close(self) -> None:
        self._finalizer()


class LocalExecutor(ChannelExecutor):
    def __init__(self, devices: Sequence[str]) -> None:
        super().__init__()
        folder = tempfile.TemporaryDirectory(prefix="slipstream-", ignore_cleanup_errors=True)
        self.ranks = tuple(map(Rank, devices))
        self.meeting = Meeting(("127.0.0.1",) * len(devices), os.path.join(folder.name, "store"))
        for rank in range(len(devices)):
            process = self._start("serve", worker_environment(devices, rank))
            self._connect(process.accept, process.end)
        self._cleanups.append(folder.cleanup)


def _run_all(cleanups: list[Callable[[], object]]) -> None:
    for cleanup in cleanups:
        cleanup()


def worker_environment(devices: Sequence[str], rank: int) -> dict[str, str]:
    environment = dict(os.environ)
    environment["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // len(devices)))
    environment["NCCL_SOCKET_IFNAME"] = "lo"
    if len(set(devices)) < len(devices):
        environment["NCCL_HOSTID"] = f"slipstream-{rank}"  # NCCL refuses one host's GPU twice
    # ComfyUI chooses this allocator for itself. It keeps memory that NCCL then cannot have.
    for name in ALLOCATOR_SETTINGS:
        settings = environment.pop(name, "").split(",")
        if kept := ",".join(each for each in settings if "cudaMallocAsync" not in each):
            environment[name] = kept
    return environment
