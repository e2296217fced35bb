"""An ordinary MODEL whose weights are in the workers.

The host holds ComfyUI's own model classes on the meta device, so that LoRA loaders and samplers
find every shape that they look for. The server is never a rank: a mismatched collective aborts.
"""

import inspect
from typing import Any

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from . import refusals
from .cfg_split import split_conds
from .layout import choose_layout
from .pool import Pool
from .remote import RemoteModel


class ParallelPatcher(ModelPatcher):
    """Passes ComfyUI's loading and unloading on to the workers."""

    def loaded_size(self) -> int:
        return int(self.model.remote.loaded_size)

    def partially_load(
        self, device_to: Any, extra_memory: float = 0, *args: Any, **kwargs: Any
    ) -> int:
        refusals.check_patcher(self)
        self.unpatch_model(unpatch_weights=False)  # object patches, which stay in the host
        self.patch_model(load_weights=False)
        before = self.loaded_size()
        # The workers leave free what ComfyUI meant to leave free for sampling.
        reserve = max(0, comfy.model_management.get_free_memory(device_to) - extra_memory)
        self.model.remote.load(self, reserve)
        self.model.device = device_to
        return self.loaded_size() - before

    def partially_unload(
        self, device_to: Any, memory_to_free: float = 0, *args: Any, **kwargs: Any
    ) -> int:
        return int(self.model.remote.unload(memory_to_free))

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True) -> None:
        super().unpatch_model(None, unpatch_weights=False)
        if unpatch_weights:
            self.model.remote.unload()
            self.model.device = self.offload_device

    def cleanup(self, *args: Any, **kwargs: Any) -> None:
        super().cleanup(*args, **kwargs)
        self.model.remote.end_run()

    def register_all_hook_patches(self, *args: Any, **kwargs: Any) -> Any:
        registered = super().register_all_hook_patches(*args, **kwargs)
        try:
            refusals.check_patcher(self)
        except ValueError:
            self.restore_hook_patches()
            raise
        return registered

    def get_key_patches(self, *args: Any, **kwargs: Any) -> Any:
        refusals.refuse("merging, since its weights are in other processes", "Merge first and save")

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> Any:
        refusals.refuse("saving, since its weights are in other processes", "Remove the save node")


def load_in_workers(
    path: str,
    options: dict[str, Any],
    devices: tuple[str, ...],
    layout: str,
    cfg_parallel: bool,
    timeout: float,
) -> ParallelPatcher:
    lanes = 2 if cfg_parallel else 1
    choose_layout(layout, len(devices), 1, lanes)  # fails before any worker starts
    remote = RemoteModel(Pool.of(devices), path, options, timeout)
    config, size = remote.open()
    model = _weightless(*config)
    heads = refusals.sharded_family(model).network.num_heads
    remote.whole = choose_layout(layout, len(devices), heads)
    remote.split = choose_layout(layout, len(devices), heads, lanes) if cfg_parallel else None
    remote.latent_channels = model.latent_format.latent_channels
    model.remote = remote
    _send_forward_to(remote, model.diffusion_model)

    default = comfy.model_management.get_torch_device()
    device = default if str(default) in devices else torch.device(devices[0])
    model.device = torch.device("cpu")
    patcher = ParallelPatcher(model, device, model.device, size)
    if cfg_parallel:
        patcher.add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, "slipstream", split_conds)
    return patcher


def _weightless(config_class: Any, fields: dict[str, Any]) -> Any:
    config = config_class(fields["unet_config"])
    vars(config).update(fields)
    config.custom_operations = torch.nn  # ComfyUI's own may make no weight until one is loaded
    return config.get_model({}, "", device=torch.device("meta"))


def _send_forward_to(remote: RemoteModel, network: Any) -> None:
    """Below the network's DIFFUSION_MODEL wrappers, which so run in the host as ever."""
    names = list(inspect.signature(network._forward).parameters)

    def forward(*args: Any, **keywords: Any) -> torch.Tensor:
        keywords.update(zip(names, args, strict=False))
        return remote.forward(keywords.pop("x"), keywords.pop("timestep"), keywords)

    network._forward = forward
