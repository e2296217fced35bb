"""Joining a Ray cluster. The workers and the harness share it, and it imports nothing slow.

The address comes from the environment alone: a shared workflow must not choose where we connect.
"""

import hashlib
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

SECONDS_TO_REACH = 3.0
NODE_LABEL = "ray.io/node-id"
COMFYUI_VARIABLE = "SLIPSTREAM_COMFYUI"  # on a host whose ComfyUI is in another folder


class ClusterError(RuntimeError):
    pass


def address() -> str:
    text = os.environ.get("RAY_ADDRESS", "").strip()
    host, _, port = text.rpartition(":")
    if not (host and port.isdigit()) or "/" in host:
        state = f"It is {text!r}" if text else "It is not set"
        raise ClusterError(
            f"Ray needs RAY_ADDRESS in the environment, as the head's HOST:PORT. {state}. Set it "
            "and start again: a workflow cannot name a cluster."
        )
    return text


def _answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host.strip("[]"), port), SECONDS_TO_REACH).close()
    except OSError:
        return False
    return True


def connect() -> Any:
    """Returns `ray`. Ray ends a process that loses its cluster, so never call this in ComfyUI's."""
    head = address()
    os.environ.update(RAY_AUTH_MODE="token", RAY_USAGE_STATS_ENABLED="0")
    host, _, port = head.rpartition(":")
    if not _answers(host, int(port)):  # Ray itself would try for minutes
        raise ClusterError(f"No Ray cluster answers at {head}, the address in RAY_ADDRESS.")
    import ray

    try:
        ray.init(address=head, logging_level="ERROR", log_to_driver=False)
    except Exception as error:  # Ray has many kinds
        raise ClusterError(
            f"Could not join the Ray cluster at {head}. This machine must be one of its hosts, and "
            f"have its token in ~/.ray/auth_token. Ray says: {error}"
        ) from None
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # hosts import us only later
    return ray


def reachable_nodes(ray: Any) -> list[dict[str, Any]]:
    """Ray takes most of a minute to notice a host that is cut off."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    with ThreadPoolExecutor(max(1, len(nodes))) as threads:
        answers = threads.map(
            lambda n: _answers(n["NodeManagerAddress"], n["NodeManagerPort"]), nodes
        )
        return [node for node, answered in zip(nodes, answers, strict=True) if answered]


def folders_here(pack: str, comfyui: str) -> tuple[str, str]:
    """This host's Slipstream and ComfyUI, given those of the machine that asks."""
    own = Path(os.environ.get(COMFYUI_VARIABLE) or comfyui)
    in_it = own / "custom_nodes" / Path(pack).name
    return str(in_it) if in_it.is_dir() else pack, str(own)


def software(pack: str, comfyui: str) -> dict[str, str]:
    """By their source, since two checkouts of one version number may differ."""

    def digest(folder: str, *parts: str) -> str:
        files = sorted(file for part in parts for file in Path(folder, part).rglob("*.py"))
        text = b"".join(file.read_bytes() for file in files).replace(b"\r\n", b"\n")
        return (
            f"source {hashlib.sha256(text).hexdigest()[:12]}" if files else f"nothing in {folder}"
        )

    torch = next((found.version for found in metadata.distributions(name="torch")), "none")
    return {
        "Slipstream": digest(pack, "runtime", "cache_backends", "nodes"),
        "ComfyUI": digest(comfyui, "comfy"),
        "torch": torch,
    }


def check_software(host: str, theirs: dict[str, str], ours: dict[str, str]) -> None:
    for name in ours:
        if theirs[name] != ours[name]:
            raise ClusterError(
                f"The host {host} has another {name}: {theirs[name]} there, and {ours[name]} here. "
                f"Install the same one there. If its ComfyUI is in another folder, set "
                f"{COMFYUI_VARIABLE} before `ray start`."
            )
