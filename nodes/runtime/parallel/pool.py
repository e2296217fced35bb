"""The workers for one list of devices. Any failure ends them all; the next prompt starts anew."""

import os
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable
from functools import partial
from itertools import count
from typing import Any, ClassVar

import comfy.cli_args
import comfy.model_management
import torch

from . import wire
from .channel import Channel, LocalChannel

SECONDS_FOR_THE_CAUSE = 0.5  # the first rank to complain may only have lost its peer


class WorkerError(RuntimeError):
    pass


class Mailbox:
    """What the workers have said. The channels' threads hold this, and not the workers."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.replies: dict[int, dict[int, Any]] = {}  # for the requests that are waited for
        self.errors: dict[int, str | None] = {}  # None: the worker has gone

    def receive(self, rank: int, data: bytes | None) -> None:
        try:
            number, result, error = (None, None, None) if data is None else wire.decode(data)
        except Exception as failure:  # in a channel's thread, where nobody would hear of it
            number, result, error = None, None, f"its answer is unreadable ({failure!r})"
        with self.changed:
            if data is None or error is not None:
                self.errors.setdefault(rank, error)
            elif number in self.replies:
                self.replies[number][rank] = result
            self.changed.notify_all()


class Workers:
    """One generation of processes."""

    def __init__(self, devices: tuple[str, ...]) -> None:
        self.devices = devices
        self._mailbox, self._numbers = Mailbox(), count()
        self._channels: list[Channel] = []
        folder = tempfile.TemporaryDirectory(prefix="slipstream-", ignore_cleanup_errors=True)
        self.close = weakref.finalize(self, _close, self._channels, folder)
        start = {
            "devices": devices,
            "flags": vars(comfy.cli_args.args),
            "store": os.path.join(folder.name, "store"),
        }
        for rank in range(len(devices)):
            receive = partial(self._mailbox.receive, rank)
            self._channels.append(LocalChannel(_environment(devices, rank), receive))
            self.tell("start", {"rank": rank, **start}, [rank])

    @property
    def healthy(self) -> bool:
        return self.close.alive and not self._mailbox.errors

    def tell(
        self,
        command: str,
        arguments: dict[str, Any],
        ranks: Iterable[int] | None = None,
        number: int = -1,
    ) -> None:
        message = wire.encode((number, command, arguments))
        for rank in range(len(self.devices)) if ranks is None else ranks:
            self._channels[rank].send(message)

    def ask(
        self,
        command: str,
        arguments: dict[str, Any],
        timeout: float,
        ranks: range | None = None,
        interruptible: bool = True,
    ) -> list[Any]:
        """Every rank's answer. After an interrupt they finish the request, and it is dropped."""
        ranks = ranks or range(len(self.devices))
        box, number, deadline = self._mailbox, next(self._numbers), time.monotonic() + timeout
        answers = box.replies[number] = {}
        try:
            self.tell(command, arguments, ranks, number)
            while True:
                with box.changed:
                    box.changed.wait_for(lambda: box.errors or len(answers) == len(ranks), 0.1)
                if len(answers) == len(ranks):
                    return [answers[rank] for rank in ranks]
                if box.errors:
                    raise self._failure(self._cause())
                if time.monotonic() > deadline:
                    silent = ", ".join(self._name(rank) for rank in ranks if rank not in answers)
                    raise self._failure(
                        f"{silent} gave no answer within {timeout:g} s, the loader's timeout"
                    )
                if interruptible:
                    comfy.model_management.throw_exception_if_processing_interrupted()
        finally:
            with box.changed:
                del box.replies[number]

    def _name(self, rank: int) -> str:
        return f"rank {rank} ({self.devices[rank]})"

    def _cause(self) -> str:
        time.sleep(SECONDS_FOR_THE_CAUSE)
        errors = list(dict(self._mailbox.errors).items())
        rank, error = next((item for item in errors if item[1] is None), errors[0])
        how = f"ended ({self._channels[rank].close()})" if error is None else f"failed: {error}"
        return f"{self._name(rank)} {how}"

    def _failure(self, cause: str) -> WorkerError:
        self.close()  # the others may be stuck in a collective
        return WorkerError(
            f"Sequence-Parallel Loader: {cause.rstrip('.')}. "
            "The workers were stopped, and the next prompt starts new ones."
        )


def _close(channels: list[Channel], folder: "tempfile.TemporaryDirectory[str]") -> None:
    for channel in channels:
        channel.close()
    folder.cleanup()


def _environment(devices: tuple[str, ...], rank: int) -> dict[str, str]:
    environment = dict(os.environ)
    environment["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // len(devices)))
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if len(set(devices)) < len(devices):
        environment["NCCL_HOSTID"] = f"slipstream-{rank}"  # NCCL refuses one host's GPU twice
    return environment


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
        self._workers = self.running or Workers(self.devices)
        return self._workers
