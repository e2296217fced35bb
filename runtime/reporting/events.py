"""Tells the page and the harness about a run, over ComfyUI's websocket."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from comfy_execution.graph_utils import is_link

from ..options import Options
from . import journal

REPORT_NODE = "SlipstreamTimingReport"


def prompt_server() -> Any:
    """None where ComfyUI is used as a library."""
    server_class = getattr(sys.modules.get("server"), "PromptServer", None)
    return getattr(server_class, "instance", None)


class PageEvents:
    """Sends to the nodes that show a run: those that patched its model, and reports after it."""

    def __init__(self, *patch_nodes: str | None) -> None:
        self._server = prompt_server()
        self._prompt_id, self._sampler = journal.executing_prompt(), journal.executing_node()
        self._address: dict[str, object] | None = None
        running = dict(self._server.prompt_queue.currently_running) if self._server else {}
        for _, prompt_id, prompt, extra, *_ in running.values():
            if prompt_id == self._prompt_id:
                workflow = (extra.get("extra_pnginfo") or {}).get("workflow")
                self._address = {
                    "workflow_id": workflow.get("id") if isinstance(workflow, dict) else None,
                    "nodes": [*filter(None, patch_nodes), *_reports_after(prompt, self._sampler)],
                }

    def send(self, event: str, run: Mapping[str, object]) -> None:
        if self._address is not None:
            run = {"prompt_id": self._prompt_id, "sampler_node": self._sampler, **run}
            message = {"prompt_id": self._prompt_id, **self._address, "run": run}
            self._server.send_sync(f"slipstream.{event}", message, self._server.client_id)


def _reports_after(prompt: Options, sampler: str | None) -> list[str]:
    return [
        node_id
        for node_id, node in prompt.items()
        if node.get("class_type") == REPORT_NODE and sampler in upstream(prompt.get, node_id)
    ]


def upstream(node_of: Callable[[str], Options | None], node_id: str) -> set[str]:
    """The ids of all that leads to a node. `node_of` gives a node by its id, or None."""
    found: set[str] = set()
    pending = [node_id]
    while pending:
        inputs = (node_of(pending.pop()) or {}).get("inputs", {})
        sources = {value[0] for value in inputs.values() if is_link(value)} - found
        found |= sources
        pending += sources
    return found
