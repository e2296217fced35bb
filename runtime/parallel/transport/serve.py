"""A local worker's loop."""

import os
from contextlib import suppress

from .link import Link


def serve() -> None:
    link = Link()
    link.beat_while(lambda: True)
    from .responder import Responder  # torch takes seconds to import, so the heartbeat comes first

    with suppress(EOFError, OSError):
        responder = Responder(link.receive())
        while True:
            link.send(responder.answer(link.receive()))
    os._exit(0)  # a clean shutdown would wait for ranks that are gone
