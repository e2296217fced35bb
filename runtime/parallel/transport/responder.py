"""Runs a worker's commands, which come as bytes."""

import traceback
from typing import TYPE_CHECKING

import torch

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
            if self._worker.device.type == "cuda":  # it is a thread's, and Ray uses several
                torch.cuda.set_device(self._worker.device)
            return encode((decode(command)(self._worker), None))
        except Exception as error:  # whatever it is, the host has to hear of it
            traceback.print_exc()
            return encode((None, f"{type(error).__name__}: {error}"))
