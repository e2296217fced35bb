"""What a worker process does. Each public method is a command from the host."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.model_management
import comfy.sd
import torch
from torch.utils._pytree import tree_map_only

from ..blocks import BlockPass
from ..clock import HostClock, clock_for
from ..spans import Spans, check_fits, span_at
from .layout import Layout
from .messages import Answer, Request
from .refusals import sharded_family
from .shards import Groups, Shards
from .wire import Constant, compact


@dataclass
class Model:
    path: str
    options: dict[str, Any]
    patches: dict[str, Any] = field(default_factory=dict)
    compute_dtype: torch.dtype | None = None
    plain: Any = None
    patched: Any = None

    def patcher(self) -> Any:
        if self.plain is None:
            self.plain = comfy.sd.load_diffusion_model(self.path, model_options=self.options)
        if self.patched is None:
            self.patched = self.plain.clone()
            self.patched.add_patches({})  # a new identity, so that ComfyUI patches afresh
            self.patched.patches = self.patches
            if self.compute_dtype is not None:
                self.patched.set_model_compute_dtype(self.compute_dtype)
        return self.patched


@dataclass
class RunState:
    clock: HostClock
    spans: Spans | None
    constants: dict[tuple[Layout, Constant], torch.Tensor] = field(default_factory=dict)


class Worker:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._models: dict[int, Model] = {}
        self._groups: dict[Layout, Groups] = {}
        self._runs: dict[int, RunState] = {}

    def open(self, model: int, path: str, options: dict[str, Any]) -> tuple[Any, int]:
        self._models[model] = Model(path, options)
        patcher = self._models[model].patcher()
        config = patcher.model.model_config  # its __getattr__ defeats pickle
        return (type(config), vars(config)), patcher.model_size()

    def forget(self, model: int) -> None:
        self.unload(model)
        self._models.pop(model, None)

    def patch(self, model: int, patches: dict[str, Any], compute_dtype: torch.dtype | None) -> None:
        self._models[model] = replace(
            self._models[model], patches=patches, compute_dtype=compute_dtype, patched=None
        )

    def load(self, model: int, layouts: list[Layout], reserve: float) -> int:
        for layout in layouts:
            if layout not in self._groups:
                self._groups[layout] = Groups.create(layout)
        patcher = self._models[model].patcher()
        comfy.model_management.load_models_gpu([patcher], memory_required=reserve)
        return int(patcher.loaded_size())

    def unload(self, model: int, amount: float | None = None) -> int:
        """Frees `amount` bytes of the device, or all. Returns how many stay loaded."""
        entry = self._models.get(model)
        if entry is None or entry.plain is None:
            return 0
        loaded = comfy.model_management.current_loaded_models
        for held in [held for held in loaded if held.model.is_clone(entry.plain)]:
            if held.model_unload(amount):
                loaded.remove(held)
        remaining = int(entry.plain.loaded_size())
        if self._device.type == "cpu" and not remaining:  # nowhere to offload to
            entry.plain = entry.patched = None
        comfy.model_management.soft_empty_cache()
        return remaining

    def begin_run(self, model: int, spans: Spans | None) -> None:
        if spans is not None:  # imports cache-dit now, outside the timeout of a model call
            check_fits(spans.config, sharded_family(self._models[model].patcher().model))
        self._runs[model] = RunState(clock_for(self._device), spans)

    def end_run(self, model: int) -> None:
        self._runs.pop(model, None)
        comfy.model_management.soft_empty_cache()  # the host's VAE is next

    def forward(self, model: int, request: Request) -> Answer:
        run, inner = self._runs[model], self._models[model].patcher().model
        start, shards = run.clock.mark(), Shards(self._groups[request.layout], run.clock)
        x, kwargs = self._inputs(run, request)
        family = sharded_family(inner)
        place = request.place and replace(
            request.place, timestep=request.place.timestep.to(self._device)
        )
        span = span_at(family, run.spans, place, shards.reduce)
        blocks = BlockPass(family, span, place.step if place else 0)
        with ExitStack() as module_hooks:
            sharding = family.sharding(family, shards, request.control, module_hooks)
            options = sharding.outside(blocks.hooked(sharding.inside(request.options)))
            output = family.network(
                x,
                request.timestep.to(self._device),
                control=request.control,
                transformer_options=options,
                **kwargs,
            )
        end = run.clock.mark()
        run.clock.wait()
        run.clock.note_memory()
        return Answer(
            compact(output)
            if torch.distributed.get_rank() % request.layout.lane_size == 0
            else None,
            blocks.verdict(kwargs),
            run.clock.milliseconds(start, end),
            shards.communication_ms(),
            run.clock.peak_memory(),
            *((run.spans.notes, run.spans.polynomials) if run.spans else ()),
        )

    def _inputs(self, run: RunState, request: Request) -> tuple[torch.Tensor, dict[str, Any]]:
        for constant, tensor in request.constants.items():
            if tensor is None:
                del run.constants[request.layout, constant]
            else:
                run.constants[request.layout, constant] = tensor.to(self._device)
        steady = tree_map_only(
            Constant, lambda key: run.constants[request.layout, key], request.steady
        )
        channels, kwargs = steady
        x = request.x.to(self._device)
        return x if channels is None else torch.cat([x, channels], dim=1), kwargs
