"""Makes a process a worker. Nothing here may import ComfyUI's models before `start` runs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from comfy.cli_args import args

from .groups import COLLECTIVE_TIMEOUT

if TYPE_CHECKING:
    from .worker import Worker


@dataclass(frozen=True)
class Startup:
    rank: int
    devices: tuple[str, ...]
    flags: dict[str, object]  # the host's command line
    store: str  # a file through which the ranks meet, so that nothing listens for it

    def start(self) -> "Worker":
        device, count = torch.device(self.devices[self.rank]), len(self.devices)
        vars(args).update(self.flags, cpu=device.type == "cpu")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # Plain "gloo" would make diffusers look for an accelerator to exchange sizes on.
        backend = "cpu:gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
        dist.init_process_group(
            backend,
            store=dist.FileStore(self.store, count),
            rank=self.rank,
            world_size=count,
            timeout=COLLECTIVE_TIMEOUT,
        )
        from .worker import Worker  # ComfyUI reads its flags and its device once, on import

        return Worker(device)
