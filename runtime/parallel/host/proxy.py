"""An ordinary MODEL whose weights are in the workers.

The host holds ComfyUI's own model classes on the meta device, so that LoRA loaders and samplers
find every shape that they look for. The server is never a rank: a mismatched collective aborts.
"""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import comfy.model_management
import comfy.sampler_helpers
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ...options import Wrapper
from ...sampling.plan import with_method
from ..device_lists import RAY_CPU, RAY_GPU
from ..refusal import refuse
from ..weights.files import ModelFile
from .arrangement import Settings
from .calls import refusals
from .calls.cfg_split import KEY, split_conds
from .method import ParallelMethod
from .pool import Pool
from .remote import RemoteModel

COMPILING_WRAPPER = "torch.compile"  # TorchCompileModel's key


class ParallelPatcher(ModelPatcher):
    """Passes ComfyUI's loading and unloading on to the workers."""

    def model_size(self) -> int:
        return int(self.model.remote.size)

    def add_wrapper_with_key(self, wrapper_type: str, key: str, wrapper: Wrapper) -> None:
        if key != COMPILING_WRAPPER:  # the workers compile, with the settings in model_options
            super().add_wrapper_with_key(wrapper_type, key, wrapper)

    def _check(self) -> None:
        remote = self.model.remote
        refusals.check_patcher(self, remote.family, remote.arrangement.weights)

    def loaded_size(self) -> int:
        return int(self.model.remote.loaded_size)

    def partially_load(
        self, device_to: torch.device, extra_memory: float = 0, *args: object, **kwargs: object
    ) -> int:
        self._check()
        self.unpatch_model(unpatch_weights=False)  # object patches, which stay in the host
        self.patch_model(load_weights=False)
        before = self.loaded_size()
        # What ComfyUI meant to leave free for sampling.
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
            self._check()
        except ValueError:
            self.restore_hook_patches()
            raise
        return registered

    def get_key_patches(self, *args: object, **kwargs: object) -> NoReturn:
        refuse("merging, since its weights are in other processes", "Merge first and save")

    def state_dict_for_saving(self, *args: object, **kwargs: object) -> NoReturn:
        refuse("saving, since its weights are in other processes", "Remove the save node")


def _before_sampling(
    executor: Callable[..., object],
    patcher: ModelPatcher,
    shape: object,
    conds: object,
    *args: object,
    **kwargs: object,
) -> object:
    if remote := getattr(patcher.model, "remote", None):
        remote.end_run()  # one that failed before ComfyUI could clean up after it
        # ComfyUI leaves no room itself where it has no card, or under --highvram.
        remote.least_reserve = comfy.sampler_helpers.estimate_memory(patcher, shape, conds)[1]
    return executor(patcher, shape, conds, *args, **kwargs)


def load_in_workers(file: ModelFile, devices: tuple[str, ...], settings: Settings) -> ModelPatcher:
    if devices != (RAY_GPU,):  # of which only the cluster knows the number
        settings.check(len(devices))  # before any worker starts
    remote = RemoteModel(Pool.of(devices), file, settings)
    default = comfy.model_management.get_torch_device()
    if devices[0] == RAY_GPU or str(default) in devices:
        device = default  # a worker may share it, so ComfyUI makes room there
    else:
        device = torch.device("cpu" if devices[0] == RAY_CPU else devices[0])
    remote.model.device = torch.device("cpu")
    patcher = ParallelPatcher(remote.model, device, remote.model.device)
    patcher.add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, KEY, split_conds)
    patcher.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, KEY, _before_sampling)
    remote.patcher = weakref.ref(patcher)
    return with_method(patcher, ParallelMethod())
