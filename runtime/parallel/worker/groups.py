"""The ranks' process groups: NCCL between GPUs where torch has it, and otherwise gloo."""

import os
import socket
import sys
from collections.abc import Hashable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist

from ...devices import has_nccl
from ..layout import Layout

# The host keeps the deadline. This only stops torch's own from coming first.
COLLECTIVE_TIMEOUT = timedelta(days=1)
BOUND_GLOO = "slipstream_gloo"
Group = dist.ProcessGroup | None  # None for a rank that is alone in it


@dataclass(frozen=True)
class Groups:
    """The process groups that this rank belongs to under one layout."""

    layout: Layout
    lane: Group = None
    ulysses: Group = None
    ring: Group = None


@dataclass(frozen=True)
class Meeting:
    """Where the ranks find each other."""

    addresses: tuple[str, ...]  # on which each rank listens
    file: str = ""  # on one machine, so that nothing else listens
    port: int = 0  # otherwise the first rank's, once it listens


class World:
    """Connects all ranks, once they must exchange something, which CFG parallel never does."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._device = rank, device
        self._groups: dict[Hashable, Group] = {}
        self._layouts: dict[Layout, Groups] = {}
        self._store: dist.Store | None = None

    def listen(self, meeting: Meeting) -> int:
        """Starts the ranks' store and returns its port. torch's would listen on all addresses."""
        server = socket.create_server((meeting.addresses[0], 0))
        host, port = server.getsockname()
        self._store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
        )
        return int(port)

    def join(self, meeting: Meeting, layout: Layout) -> None:
        """Makes the layout's groups. All ranks must call this, and `lane`, in the same order."""
        if not dist.is_initialized():
            self._meet(meeting)
        ranks = torch.arange(dist.get_world_size())
        grid = ranks.view(-1, layout.ring, layout.ulysses)
        self._layouts[layout] = Groups(
            layout,
            lane=self._own_group(ranks.view(layout.lanes, -1)),
            ulysses=self._own_group(grid.flatten(0, 1)),
            ring=self._own_group(grid.transpose(1, 2).flatten(0, 1)),
        )

    def groups(self, layout: Layout) -> Groups:
        return self._layouts[layout] if layout.lane_size > 1 else Groups(layout)

    def lane(self, layout: Layout, name: str = "") -> dist.ProcessGroup:
        """Returns this rank's lane. A `name` makes a second one, whose collectives run apart."""
        group = self._own_group(torch.arange(dist.get_world_size()).view(layout.lanes, -1), name)
        assert group is not None
        return group

    def _meet(self, meeting: Meeting) -> None:
        count, gloo = len(meeting.addresses), partial(_gloo_on, meeting.addresses[self._rank])
        dist.Backend.register_backend(BOUND_GLOO, gloo, devices=["cpu", "cuda"])
        if meeting.file:
            self._store = dist.FileStore(_as_torch_can_open(meeting.file), count)
        elif self._store is None:
            self._store = dist.TCPStore(meeting.addresses[0], meeting.port)
        with_nccl = self._device.type == "cuda" and has_nccl()
        dist.init_process_group(
            f"cpu:{BOUND_GLOO},cuda:nccl" if with_nccl else BOUND_GLOO,
            store=self._store,
            rank=self._rank,
            world_size=count,
            timeout=COLLECTIVE_TIMEOUT,
        )

    def _own_group(self, rows: torch.Tensor, name: str = "") -> Group:
        """Makes a group of each row, once only since each costs VRAM, and returns this rank's."""
        ranks = rows.tolist()
        key = (name, *map(tuple, ranks))
        if key not in self._groups and rows.shape[1] > 1:
            own, _ = dist.new_subgroups_by_enumeration(ranks, COLLECTIVE_TIMEOUT)
            self._groups[key] = cast(Group, own)
        return self._groups.get(key)


def _as_torch_can_open(path: str) -> str:
    """On Windows torch opens no path beyond ASCII, and the temporary folder has the user's name."""
    if sys.platform != "win32":
        return path
    os.chdir(os.path.dirname(path))
    return os.path.basename(path)


def _gloo_on(address: str, store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Makes a gloo back end on `address`. By default gloo listens on the machine's public one."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    try:
        options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
    except RuntimeError as error:
        if "unsupported gloo device" not in str(error):
            raise
        raise RuntimeError(
            f"the workers cannot talk to each other under torch {torch.__version__}, whose gloo "
            "is broken, as that of 2.8.0 for Windows is. Update torch to 2.9 or newer"
        ) from error
    return gloo(store, rank, size, options)
