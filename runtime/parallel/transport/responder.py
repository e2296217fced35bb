"""Runs a worker's commands, which come as bytes."""

import traceback
from typing import TYPE_CHECKING

import torch

from ...devices import select
from .pickling import decode, encode

if TYPE_CHECKING:
    from ..worker.worker import Worker


class Responder:
    def __init__(self, startup: bytes) -> None:
        self._startup = startup
        self._worker: Worker | None = None

    @torch.inference_mode()
    def answer(self, command: bytes) -> bytes:
        try:
            self._worker = self._worker or decode(self._startup).start()
            select(self._worker.device)  # Each thread has its own, and Ray uses several.
            return encode((decode(command)(self._worker), None))
        except Exception as error:  # whatever it is, the host has to hear of it
            traceback.print_exc()
            return encode((None, f"{type(error).__name__}: {error}"))
