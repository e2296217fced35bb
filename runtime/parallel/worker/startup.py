"""Makes a process a worker. Nothing here may import ComfyUI's models before `start` runs."""

import gc
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from comfy.cli_args import args

from ...devices import select

if TYPE_CHECKING:
    from .worker import Worker


@dataclass(frozen=True)
class Startup:
    rank: int
    device: str
    workers_on_machine: int
    flags: dict[str, object]  # the host's command line

    def start(self) -> "Worker":
        device = torch.device(self.device)
        vars(args).update(self.flags, cpu=device.type == "cpu", cuda_malloc=False)
        args.highvram = args.gpu_only = False  # they would put a whole model on each card at once
        select(device)
        if device.type == "cpu" and sys.platform == "linux":
            # gloo's reader would preempt the thread whose lock it needs, and spin for a time slice.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        # ComfyUI reads its flags and its device once, on import.
        import comfy.model_management

        from .worker import Worker

        comfy.model_management.MAX_PINNED_MEMORY //= self.workers_on_machine
        gc.freeze()  # a collection would otherwise scan all of torch, at each unloading
        return Worker(self.rank, device)
