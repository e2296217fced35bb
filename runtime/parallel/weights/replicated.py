"""Weights that ComfyUI's own memory management holds and offloads."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import comfy.model_management
from comfy.model_patcher import ModelPatcher
from torch.nn import Module

from .files import convert


class ReplicatedWeights:
    """Holds all of a model's weights. The other ways of holding them derive from this class."""

    # Times each exchange of weights or of partial results. A model call sets it.
    timing: Callable[[], AbstractContextManager[None]] = nullcontext

    def __init__(self, patcher: ModelPatcher) -> None:
        self.patcher = patcher
        for parameter in patcher.model.parameters():
            convert(parameter)

    @property
    def size(self) -> int:
        return int(self.patcher.model_size())

    @property
    def on_device(self) -> int:
        return int(self.patcher.loaded_size())

    def load(self, reserve: float) -> None:
        """Loads the weights onto the device, as far as that leaves `reserve` bytes free."""
        comfy.model_management.load_models_gpu([self.patcher], memory_required=reserve)

    def offload(self, amount: float) -> bool:
        """Tries to free `amount` bytes of the device and keep the rest there. Says if it could."""
        patcher = self.patcher
        return (
            amount < self.on_device
            and patcher.partially_unload(patcher.offload_device, amount) >= amount
        )

    def expect(self, block: Module | None) -> None:
        """Hears which block is sure to run next, so that a subclass can fetch its weights."""

    def end_call(self) -> None:
        """Lets a subclass free what it gathered for one use of the model."""

    def close(self) -> None:
        """Makes ComfyUI forget the model without moving it to RAM, where the file is already."""
        self.patcher.unpin_all_weights()
        loaded = comfy.model_management.current_loaded_models
        loaded[:] = [each for each in loaded if each.model is not self.patcher]
