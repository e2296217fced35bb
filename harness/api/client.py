"""ComfyUI's HTTP and websocket API."""

import json
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
import websocket

from ..errors import HarnessError, ServerGone, WorkflowFailed
from .messages import describe_failure, describe_rejection

Prompt = dict[str, dict[str, Any]]
Listener = Callable[[str, dict[str, Any]], None]
CONNECT_SECONDS, ANSWER_SECONDS = 5, 120


@dataclass(frozen=True)
class Event:
    seconds: float  # when it arrived, on a monotonic clock
    kind: str
    data: dict[str, Any]


@dataclass(frozen=True)
class Execution:
    prompt_id: str
    events: list[Event]
    outputs: dict[str, dict[str, Any]]  # by node, as in /history


def _add_plan(events: list[Event], reports: Sequence[dict[str, Any]]) -> None:
    """The plan for a node's last tile is made after that tile's event has been sent."""
    sent = [each.data["run"]["cache"] for each in events if each.kind == "slipstream.run"]
    if reports and (own := [each for each in sent if each and "plan" in each]):
        own[-1].update({name: reports[-1][name] for name in ("plan", "carried_plan")})


class Client:
    def __init__(self, url: str) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._session = requests.Session()
        with suppress(ValueError):  # a malformed URL is reported on first use
            is_local = urlsplit(self.url).hostname in ("127.0.0.1", "localhost", "::1")
            self._session.trust_env = not is_local  # a proxy cannot reach this machine's loopback

    def request(self, method: str, route: str, **options: Any) -> requests.Response:
        options.setdefault("timeout", (CONNECT_SECONDS, ANSWER_SECONDS))
        try:
            return self._session.request(method, self.url + route, **options)
        except requests.exceptions.InvalidJSONError as error:
            raise HarnessError(f"The workflow holds a value that is not JSON: {error}.") from error
        except requests.RequestException as error:
            cause = type(error).__name__
            raise ServerGone(f"No ComfyUI answers at {self.url} ({cause}).") from error

    def get(self, route: str, **options: Any) -> Any:
        response = self.request("GET", route, **options)
        with suppress(requests.JSONDecodeError):
            if response.ok:
                return response.json()
        raise HarnessError(
            f"{self.url} does not answer like ComfyUI (HTTP {response.status_code} for {route})."
        )

    def is_up(self) -> bool:
        try:
            return self.request("GET", "/system_stats", timeout=CONNECT_SECONDS).ok
        except ServerGone:
            return False

    @cached_property
    def system(self) -> dict[str, Any]:
        return dict(self.get("/system_stats", timeout=2 * CONNECT_SECONDS))

    @cached_property
    def object_info(self) -> dict[str, Any]:
        _ = self.system  # fails quickly where the long request below would hang
        nodes = dict(self.get("/object_info"))
        # A missing node that the server replaces is as good as installed.
        answer = self.request("GET", "/node_replacements")
        for old_id, (replacement, *_) in (answer.json() if answer.ok else {}).items():
            if old_id not in nodes and replacement["new_node_id"] in nodes:
                widgets = {name: ["COMBO", {}] for name in replacement["old_widget_ids"] or []}
                schema = {"input": {"optional": widgets}, "input_order": {"optional": [*widgets]}}
                nodes[old_id] = {**nodes[replacement["new_node_id"]], **schema, "replaced": True}
        return nodes

    def execute(
        self, prompt: Prompt, timeout: float, listener: Listener | None = None
    ) -> Execution:
        """Queues `prompt` and waits for it. However this ends, the prompt is off the server."""
        deadline = time.monotonic() + timeout
        client_id, prompt_id = uuid.uuid4().hex, str(uuid.uuid4())
        with closing(self._connect(client_id)) as connection:
            try:
                self._queue(prompt, client_id, prompt_id)
                events = self._follow(connection, prompt, prompt_id, deadline, listener)
                history = self._history(prompt_id, deadline)
                _add_plan(events, history["prompt"][3].get("slipstream_speed_up", ()))
                return Execution(prompt_id, events, history["outputs"])
            except BaseException as error:
                self.cancel(prompt_id)
                if isinstance(error, TimeoutError):
                    message = f"The workflow did not finish within {timeout:g} s (--timeout)."
                    raise HarnessError(message) from None
                raise

    def cancel(self, prompt_id: str) -> None:
        with suppress(ServerGone):
            self.request("POST", "/queue", json={"delete": [prompt_id]}, timeout=CONNECT_SECONDS)
            # Older servers ignore the id, and would interrupt somebody else's prompt.
            running = self.get("/queue", timeout=CONNECT_SECONDS)["queue_running"]
            if any(item[1] == prompt_id for item in running):
                body = {"prompt_id": prompt_id}
                self.request("POST", "/interrupt", json=body, timeout=CONNECT_SECONDS)

    def download(self, file: dict[str, str], target: Path) -> None:
        query = {key: file.get(key, "") for key in ("filename", "subfolder", "type")}
        response = self.request("GET", "/view", params=query)
        if not response.ok:
            raise HarnessError(f"Could not fetch {file['filename']} (HTTP {response.status_code}).")
        target.write_bytes(response.content)

    def profile(self, name: str) -> bytes:
        response = self.request("GET", "/slipstream/profile", params={"name": name})
        if not response.ok:
            raise HarnessError(f"Could not fetch the profile {name!r}: {response.text[:300]}")
        return response.content

    def _connect(self, client_id: str) -> websocket.WebSocket:
        address = f"ws{self.url.removeprefix('http')}/ws?clientId={client_id}"
        try:
            direct = None
            if not self._session.trust_env and address.startswith("ws:"):
                parts = urlsplit(address)  # a socket of our own keeps http_proxy out of it
                direct = socket.create_connection(
                    (parts.hostname, parts.port or 80), CONNECT_SECONDS
                )
            return websocket.create_connection(address, CONNECT_SECONDS, socket=direct)
        except (OSError, ValueError, websocket.WebSocketException) as error:
            raise ServerGone(f"No ComfyUI answers at {self.url} ({error}).") from error

    def _queue(self, prompt: Prompt, client_id: str, prompt_id: str) -> None:
        body = {"prompt": prompt, "client_id": client_id, "prompt_id": prompt_id}
        response = self.request("POST", "/prompt", json=body)
        try:
            answer = response.json()
        except requests.JSONDecodeError:
            answer = {"error": {"message": f"HTTP {response.status_code}: {response.text[:200]}"}}
        # ComfyUI accepts a prompt in which only some outputs are valid, and drops the others.
        if not response.ok or answer.get("node_errors"):
            raise WorkflowFailed(describe_rejection(answer, prompt))

    def _follow(
        self,
        connection: websocket.WebSocket,
        prompt: Prompt,
        prompt_id: str,
        deadline: float,
        listener: Listener | None,
    ) -> list[Event]:
        events: list[Event] = []
        while not events or events[-1].kind != "execution_success":
            event = self._receive(connection, deadline)
            if event is None or event.data.get("prompt_id") != prompt_id:
                continue
            if event.kind in ("execution_error", "execution_interrupted"):
                failure = WorkflowFailed if event.kind == "execution_error" else HarnessError
                raise failure(describe_failure(event.data, prompt))
            events.append(event)
            if listener is not None:
                listener(event.kind, event.data)
        return events

    def _receive(self, connection: websocket.WebSocket, deadline: float) -> Event | None:
        if time.monotonic() > deadline:
            raise TimeoutError
        connection.settimeout(0.5)
        try:
            message = connection.recv()
        except websocket.WebSocketTimeoutException:
            return None
        except (OSError, websocket.WebSocketException) as error:
            raise ServerGone(f"ComfyUI at {self.url} went away during the run.") from error
        if not message or not isinstance(message, str):  # previews come as bytes
            return None
        arrived, parsed = time.perf_counter(), json.loads(message)
        data = parsed.get("data")
        return Event(arrived, parsed.get("type"), data) if isinstance(data, dict) else None

    def _history(self, prompt_id: str, deadline: float) -> dict[str, Any]:
        # The server announces success just before it files the history.
        while prompt_id not in (history := self.get(f"/history/{prompt_id}")):
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.02)
        return dict(history[prompt_id])
