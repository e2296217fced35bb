"""Tells the page and the harness about a run, over ComfyUI's websocket."""

import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from . import journal
from .graph import Graph, display_id

REPORT_NODE = "SlipstreamTimingReport"


def prompt_server() -> Any:
    """Returns ComfyUI's server, or None where ComfyUI is used as a library."""
    server_class = getattr(sys.modules.get("server"), "PromptServer", None)
    return getattr(server_class, "instance", None)


@lru_cache(32)
def runs_sent(prompt_id: str | None) -> list[dict[str, object]]:
    """Keeps a queue's finished runs, for a page that was not there to hear of them."""
    return []


class PageEvents:
    """Sends to the nodes that show a run: those that patched its model, and reports after it."""

    def __init__(
        self, patch_nodes: Iterable[str | None], displaced: Iterable[str | None] = ()
    ) -> None:
        """A later node took the place of each of the `displaced`."""
        self._server, graph = prompt_server(), Graph.running()
        self._prompt_id, self._sampler = journal.executing_prompt(), journal.executing_node()
        self._address: dict[str, object] | None = None
        if self._server is None or graph is None or self._sampler is None:
            return
        own = graph.lineage(self._sampler)
        reports = (key for key in graph.of_class(REPORT_NODE) if own & set(graph.upstream(key)))
        nodes = (display_id(key) for key in (*filter(None, patch_nodes), *reports))
        self._address = {"nodes": list(dict.fromkeys(nodes))}
        self._address["displaced"] = [display_id(key) for key in displaced if key]

    def send(self, event: str, run: Mapping[str, object]) -> None:
        if self._address is not None:
            ids = {"sampler_node": self._sampler, "display_node": display_id(self._sampler)}
            run = {"prompt_id": self._prompt_id, **ids, **run}
            message = {"prompt_id": self._prompt_id, **self._address, "run": run}
            if event == "run":
                runs_sent(self._prompt_id).append(message)
            self._server.send_sync(f"slipstream.{event}", message, self._server.client_id)


def running_extra_data() -> dict[str, Any] | None:
    """Returns the running prompt's `extra_data`, in the copy that /history will hold."""
    running = dict(server.prompt_queue.currently_running) if (server := prompt_server()) else {}
    own = (item[3] for item in running.values() if item[1] == journal.executing_prompt())
    return next(own, None)


def show_activity(node: str | None, text: str) -> None:
    """Shows on a node, until its next result, what it is doing while the user waits."""
    if server := prompt_server():
        message = {"prompt_id": journal.executing_prompt(), "node": display_id(node), "text": text}
        server.send_sync("slipstream.activity", message, server.client_id)
