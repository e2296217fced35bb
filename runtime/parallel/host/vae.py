"""An ordinary VAE whose network runs in the workers, inside ComfyUI's batching and tiling."""

import copy
import weakref
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE

from ..constants import compact
from ..layout import Layout
from ..transport.executor import Command
from ..weights.files import VaeFile
from ..weights.locations import portable_path
from ..worker.vae_rows import LEAST_ROWS, ROWS, own_rows
from ..worker.worker import Worker
from .pool import Pool
from .workers import VAE_LOADER, WorkerError, Workers


class RemoteVaeNetwork(torch.nn.Module):
    def __init__(self, pool: Pool, file: VaeFile, plain: VAE, timeout: float) -> None:
        super().__init__()
        self._pool, self._file, self._timeout = pool, file, timeout
        self._scale, self._channels = plain.spacial_compression_encode(), plain.latent_channels
        self._number = pool.new_number(self)
        self._opened_in: weakref.ref[Workers] | None = None

    def workers(self) -> Workers:
        workers = self._pool.started(self._number, self._timeout)
        if self._opened_in is None or self._opened_in() is not workers:
            workers.check_file(self._file.path, self._timeout)
            file = VaeFile(portable_path(self._file.path))
            command = partial(Worker.open_vae, vae=self._number, file=file)
            workers.run(command, self._timeout, loads=True, node=VAE_LOADER)
            self._opened_in = weakref.ref(workers)
        return workers

    def release(self) -> None:
        self._pool.release(self._number)

    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        if latent.shape[1] != self._channels:
            raise ValueError(
                f"{VAE_LOADER}: {Path(self._file.path).name} decodes latents of {self._channels} "
                f"channels, and this one has {latent.shape[1]}. Choose this model's own VAE."
            )
        return self._run("decode", latent, latent.shape[ROWS])

    def encode(self, pixels: torch.Tensor) -> torch.Tensor:
        rows, spare = divmod(pixels.shape[ROWS], self._scale)
        return self._run("encode", pixels, 0 if spare else rows)

    def _run(self, method: str, tensor: torch.Tensor, rows: int) -> torch.Tensor:
        workers = self.workers()
        count = len(workers.ranks)
        layout = Layout(1, count if rows >= LEAST_ROWS * count else 1, 1)
        workers.join(layout, self._timeout)
        command = partial(Worker.run_vae, vae=self._number, method=method, layout=layout, rows=rows)
        parts = [tensor]
        if layout.lane_size > 1:
            parts = [own_rows(tensor, rows, rank, count) for rank in range(count)]
        commands: list[Command[torch.Tensor]] = [partial(command, own=compact(p)) for p in parts]
        try:
            results = workers.run(commands, self._timeout, node=VAE_LOADER)
        except WorkerError as error:
            if "OutOfMemoryError" in str(error):  # ComfyUI then tries again, in tiles
                raise comfy.model_management.OOM_EXCEPTION(str(error)) from error
            raise
        return torch.cat(results, ROWS)


class VaePatcher(ModelPatcher):
    def unpatch_model(
        self, device_to: torch.device | None = None, unpatch_weights: bool = True
    ) -> None:
        super().unpatch_model(device_to, unpatch_weights)
        if unpatch_weights:
            self.model.release()


def in_workers(plain: Any, file: VaeFile, devices: tuple[str, ...], timeout: float) -> VAE:
    vae = copy.copy(plain)
    network = RemoteVaeNetwork(Pool.of(devices), file, plain, timeout)
    count = len(network.workers().ranks)
    vae.first_stage_model = network
    vae.patcher = VaePatcher(network, plain.patcher.load_device, plain.patcher.offload_device)
    # The first worker shares ComfyUI's card, and brings the weights there for each use.
    for name in ("memory_used_decode", "memory_used_encode"):
        setattr(vae, name, partial(_share_of, getattr(plain, name), count, plain.model_size()))
    plain.first_stage_model = plain.patcher = None  # its estimates keep it alive
    return vae


def _share_of(estimate: Any, count: int, weights: int, *args: object) -> float:
    return float(estimate(*args) / count + weights)
