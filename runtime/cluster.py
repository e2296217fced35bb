"""Joining a Ray cluster. The workers and the harness share it, and it imports nothing slow.

The address comes from the environment alone: a shared workflow must not choose where we connect.
"""

import hashlib
import os
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

SECONDS_TO_REACH, SECONDS_TO_PLACE = 3.0, 15.0
GPU, CPU, MOST_DEVICES = "GPU", "CPU", 256  # Ray's names for them
INSTALL_COMMAND = f'{sys.executable} -m pip install "ray>=2.52"'
NODE_LABEL = "ray.io/node-id"
COMFYUI_VARIABLE = "SLIPSTREAM_COMFYUI"  # on a host whose ComfyUI is in another folder


class ClusterError(RuntimeError):
    pass


@dataclass(frozen=True)
class Wanted:
    kind: str
    count: int | None  # None for all


def wanted_devices(text: str) -> Wanted:
    text = "".join(text.lower().split())
    if text == "ray":
        return Wanted(GPU, None)
    if re.fullmatch(r"ray:cpu(,cpu)+", text):
        return Wanted(CPU, text.count("cpu"))
    if (match := re.fullmatch(r"ray:([0-9]{1,3})", text)) and 2 <= int(match[1]) <= MOST_DEVICES:
        return Wanted(GPU, int(match[1]))
    raise ValueError(
        f"devices holds {text!r}. Write 'ray' for every GPU of the cluster, 'ray:4' for four of "
        "them (two at least), or 'ray:cpu,cpu'. The cluster's address is never part of a "
        "workflow: it comes from RAY_ADDRESS."
    )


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
    """Joins the cluster and returns `ray`. Never call it in ComfyUI, which Ray might then end."""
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
            f"have its token in ~/.ray/auth_token. Ray says: {' '.join(str(error).split())}"
        ) from None
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # hosts import us only later
    return ray


def reachable_nodes(ray: Any) -> list[dict[str, Any]]:
    """Lists the hosts that answer, since Ray takes most of a minute to notice one is cut off."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    with ThreadPoolExecutor(max(1, len(nodes))) as threads:
        answers = threads.map(
            lambda n: _answers(n["NodeManagerAddress"], n["NodeManagerPort"]), nodes
        )
        return [node for node, answered in zip(nodes, answers, strict=True) if answered]


def reserve(ray: Any, wanted: Wanted) -> list[dict[str, Any]]:
    """Reserves the devices, and returns for each the options that put an actor on it."""
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    kind, nodes = wanted.kind, reachable_nodes(ray)
    total = int(sum(node["Resources"].get(kind, 0) for node in nodes))
    if total < (least := wanted.count or 2):
        raise ClusterError(
            f"This needs {least} {kind}s, and the Ray cluster has {total} on the {len(nodes)} of "
            "its hosts that answer. Check `ray status`, or ask for fewer devices."
        )
    count, ids = wanted.count or total, ",".join(node["NodeID"] for node in nodes)
    group = ray.util.placement_group(
        [{kind: 1}] * count,
        # GPUs of one host exchange fastest. CPU workers would only take each other's cores.
        strategy="PACK" if kind == GPU else "SPREAD",
        bundle_label_selector=[{NODE_LABEL: f"in({ids})"}] * count,
    )
    if not group.wait(SECONDS_TO_PLACE):
        raise ClusterError(
            f"Other jobs hold the Ray cluster's {kind}s, so {count} are not free. See `ray status`."
        )
    return [
        {
            "num_cpus": int(kind == CPU),
            "num_gpus": int(kind == GPU),
            "max_concurrency": 2,  # one thread answers the heartbeat
            "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index),
        }
        for index in range(count)
    ]


def take_share_of_cores(ray: Any) -> None:
    """Gives a GPU actor its share of threads instead of Ray's one. Call before importing torch."""
    node = ray.get_runtime_context().get_node_id()
    (resources,) = (each["Resources"] for each in ray.nodes() if each["NodeID"] == node)
    if ray.get_gpu_ids():
        os.environ["OMP_NUM_THREADS"] = str(max(1, int(resources.get(CPU, 1) / resources[GPU])))


def folders_here(pack: str, comfyui: str) -> tuple[str, str]:
    """Returns this host's Slipstream and ComfyUI folders, given those of the machine that asks."""
    own = Path(os.environ.get(COMFYUI_VARIABLE) or comfyui)
    in_it = own / "custom_nodes" / Path(pack).name
    return str(in_it) if in_it.is_dir() else pack, str(own)


def software(pack: str, comfyui: str) -> dict[str, str]:
    """Identifies Slipstream and ComfyUI by a hash of their source, and torch by its version."""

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


def check_software(
    host: str, theirs: dict[str, str], ours: dict[str, str], where: str = "here"
) -> None:
    for name in ours:
        if theirs[name] != ours[name]:
            elsewhere = f" If its ComfyUI is in another folder, set {COMFYUI_VARIABLE} there."
            raise ClusterError(
                f"The host {host} has another {name}: {theirs[name]} there, and {ours[name]} "
                f"{where}. Install the same one on both.{elsewhere * (name != 'torch')}"
            )


def file_identity(path: str) -> str | None:
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    digest = _digest(path, status.st_mtime_ns, status.st_size)
    return f"{status.st_size:,} bytes with SHA-256 {digest[:16]}"


@lru_cache(32)
def _digest(path: str, *version: int) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        for chunk in iter(partial(file.read, 2**24), b""):
            digest.update(chunk)
    return digest.hexdigest()
