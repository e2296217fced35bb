"""A child process's end of a connection to the host. It imports nothing slow."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Client

ADDRESS, KEY = "SLIPSTREAM_LINK_ADDRESS", "SLIPSTREAM_LINK_KEY"  # in the child's environment
HEARTBEAT, SECONDS_BETWEEN_BEATS = b"", 0.5


class Link:
    """Each message gets one reply. Heartbeats tell a slow worker from a frozen one."""

    def __init__(self) -> None:
        self._connection = Client(os.environ[ADDRESS], authkey=bytes.fromhex(os.environ[KEY]))
        self._sending = threading.Lock()
        self.receive, self.close = self._connection.recv_bytes, self._connection.close

    def send(self, message: bytes) -> None:
        with self._sending:
            self._connection.send_bytes(message)

    def beat_while(self, is_alive: Callable[[], object]) -> None:
        def beat() -> None:
            with suppress(OSError):
                while is_alive():
                    self.send(HEARTBEAT)
                    time.sleep(SECONDS_BETWEEN_BEATS)

        threading.Thread(target=beat, daemon=True).start()
