"""A worker's loop. It imports ComfyUI's models only once it has the host's flags and its device."""

import os
import traceback
from datetime import timedelta
from typing import IO, Any

import torch
import torch.distributed as dist

from . import wire

# The host keeps the deadline. This only stops torch's own from coming first.
COLLECTIVE_TIMEOUT = timedelta(days=1)


def _start(rank: int, devices: tuple[str, ...], flags: dict[str, Any], store: str) -> Any:
    from comfy.cli_args import args

    device = torch.device(devices[rank])
    vars(args).update(flags, cpu=device.type == "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Plain "gloo" would make diffusers look for an accelerator to exchange sizes on.
    backend = "cpu:gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
    meeting = dist.FileStore(store, len(devices))  # a file, so that nothing listens for it
    dist.init_process_group(
        backend, store=meeting, rank=rank, world_size=len(devices), timeout=COLLECTIVE_TIMEOUT
    )
    from .worker import Worker

    return Worker(device)


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    worker = None
    while (data := wire.read_frame(requests)) is not None:
        try:
            with torch.inference_mode():
                number, command, arguments = wire.decode(data)
                if command == "start":
                    worker, result = _start(**arguments), None
                else:
                    result = getattr(worker, command)(**arguments)
                reply = wire.encode((number, result, None))
        except Exception as error:  # whatever it is, the host has to hear of it
            traceback.print_exc()
            reply = wire.encode((None, None, f"{type(error).__name__}: {error}"))
        wire.write_frame(replies, reply)
    os._exit(0)  # a clean shutdown would wait for ranks that are gone
