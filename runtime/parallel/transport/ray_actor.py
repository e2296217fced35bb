"""A worker as a Ray actor. This module travels by value, so it imports nothing slow."""

import os
import socket
from typing import Any

import psutil

from ...cluster import folders_here, software, take_share_of_cores
from .start_worker import import_transport

# NCCL finds the direct way between two cards only if each process sees both.
ENVIRONMENT = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


class WorkerActor:
    def __init__(self, pack: str, pack_folder: str, comfyui: str) -> None:
        self._pack, self._folders = pack, folders_here(pack_folder, comfyui)

    def place(self) -> dict[str, Any]:
        import ray

        take_share_of_cores(ray)
        self._host = ray.util.get_node_ip_address()
        device, visible = "cpu", os.environ.get("CUDA_VISIBLE_DEVICES")
        for gpu in ray.get_gpu_ids():
            device = f"cuda:{visible.split(',').index(str(gpu)) if visible else gpu}"
        return {"host": self._host, "device": device, "software": software(*self._folders)}

    def greet(self, startup: bytes) -> None:
        for name, addresses in psutil.net_if_addrs().items():
            if any(
                each.family == socket.AF_INET and each.address == self._host for each in addresses
            ):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
        self._responder = import_transport("responder", self._pack, *self._folders).Responder(
            startup
        )

    def answer(self, command: bytes) -> bytes:
        return bytes(self._responder.answer(command))

    def is_alive(self) -> bool:
        return True
