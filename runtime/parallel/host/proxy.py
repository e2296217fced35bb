"""An ordinary MODEL whose weights are in the workers.

The host holds ComfyUI's own model classes on the meta device, so that LoRA loaders and samplers
find every shape that they look for. The server is never a rank: a mismatched collective aborts.
"""

import inspect
from typing import Any, NoReturn

import comfy.model_management
import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ...options import Options
from ...sampling.plan import with_method
from ..layout import choose_layout
from ..worker.worker import ModelDescription
from . import refusals
from .cfg_split import split_conds
from .method import ParallelMethod
from .pool import Pool
from .remote import RemoteModel


class ParallelPatcher(ModelPatcher):
    """Passes ComfyUI's loading and unloading on to the workers."""

    def loaded_size(self) -> int:
        return int(self.model.remote.loaded_size)

    def partially_load(
        self, device_to: torch.device, extra_memory: float = 0, *args: object, **kwargs: object
    ) -> int:
        refusals.check_patcher(self, self.model.remote.family)
        self.unpatch_model(unpatch_weights=False)  # object patches, which stay in the host
        self.patch_model(load_weights=False)
        before = self.loaded_size()
        # The workers leave free what ComfyUI meant to leave free for sampling.
        reserve = max(0, comfy.model_management.get_free_memory(device_to) - extra_memory)
        self.model.remote.load(self, reserve)
        self.model.device = device_to
        return self.loaded_size() - before

    def partially_unload(
        self, device_to: torch.device, memory_to_free: float = 0, *args: object, **kwargs: object
    ) -> int:
        return int(self.model.remote.unload(memory_to_free))

    def unpatch_model(
        self, device_to: torch.device | None = None, unpatch_weights: bool = True
    ) -> None:
        super().unpatch_model(None, unpatch_weights=False)
        if unpatch_weights:
            self.model.remote.unload()
            self.model.device = self.offload_device

    def cleanup(self, *args: object, **kwargs: object) -> None:
        super().cleanup(*args, **kwargs)
        self.model.remote.end_run()

    def register_all_hook_patches(self, *args: Any, **kwargs: Any) -> object:
        registered = super().register_all_hook_patches(*args, **kwargs)
        try:
            refusals.check_patcher(self, self.model.remote.family)
        except ValueError:
            self.restore_hook_patches()
            raise
        return registered

    def get_key_patches(self, *args: object, **kwargs: object) -> NoReturn:
        refusals.refuse("merging, since its weights are in other processes", "Merge first and save")

    def state_dict_for_saving(self, *args: object, **kwargs: object) -> NoReturn:
        refusals.refuse("saving, since its weights are in other processes", "Remove the save node")


def load_in_workers(
    path: str,
    options: Options,
    devices: tuple[str, ...],
    layout: str,
    cfg_parallel: bool,
    timeout: float,
) -> ModelPatcher:
    lanes = 2 if cfg_parallel else 1
    choose_layout(layout, len(devices), 1, lanes)  # fails before any worker starts
    remote = RemoteModel(Pool.of(devices), path, options, timeout)
    description = remote.open()
    model = _weightless(description)
    remote.family, remote.plan = refusals.sharded_family(model)
    heads = remote.family.attention_heads
    remote.whole = choose_layout(layout, len(devices), heads)
    remote.split = choose_layout(layout, len(devices), heads, lanes) if cfg_parallel else None
    remote.latent_channels = model.latent_format.latent_channels
    vars(model)["remote"] = remote
    _send_forward_to(remote)

    default = comfy.model_management.get_torch_device()
    device = default if str(default) in devices else torch.device(devices[0])
    model.device = torch.device("cpu")
    patcher = ParallelPatcher(model, device, model.device, description.size)
    if cfg_parallel:
        patcher.add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, "slipstream", split_conds)
    return with_method(patcher, ParallelMethod(devices))


def _weightless(description: ModelDescription) -> BaseModel:
    config = description.config_class(description.config_fields["unet_config"])
    vars(config).update(description.config_fields)
    config.custom_operations = torch.nn  # ComfyUI's own may make no weight until one is loaded
    return config.get_model({}, "", device=torch.device("meta"))


def _send_forward_to(remote: RemoteModel) -> None:
    """Below the network's DIFFUSION_MODEL wrappers, which so run in the host as ever."""
    network, method_name = remote.family.network, remote.family.inner_forward
    names = list(inspect.signature(getattr(network, method_name)).parameters)

    def forward(*args: object, **kwargs: object) -> torch.Tensor:
        keywords: Options = {**dict(zip(names, args, strict=False)), **kwargs}
        x, timestep = (keywords.pop(name) for name in names[:2])
        return remote.forward(x, timestep, keywords)

    setattr(network, method_name, forward)
