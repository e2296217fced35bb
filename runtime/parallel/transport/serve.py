"""A local worker's loop."""

import os
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from .pickling import decode, encode


def serve(connection: Connection) -> None:
    """The first message is a `Startup`. Each later one is a command, and gets one reply."""
    with suppress(EOFError, OSError), torch.inference_mode():
        startup, worker = decode(connection.recv_bytes()), None
        while True:
            message = connection.recv_bytes()
            try:
                worker = worker or startup.start()
                reply = encode((decode(message)(worker), None))
            except Exception as error:  # whatever it is, the host has to hear of it
                traceback.print_exc()
                reply = encode((None, f"{type(error).__name__}: {error}"))
            connection.send_bytes(reply)
    os._exit(0)  # a clean shutdown would wait for ranks that are gone
