"""What a worker process does. Each public method is a command from the host."""

from dataclasses import dataclass, field, replace

import comfy.model_management
import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher
from torch.utils._pytree import tree_map_only

from ...blocks.runner import LocalBlockRunner, ModelCall
from ...blocks.spans import SpanSource
from ...models.shard_plan import ShardPlan
from ...options import Options
from ...reporting.clock import Clock, clock_for
from ..constants import Constant, compact
from ..layout import Layout
from ..messages import ForwardAnswer, ForwardRequest
from .exchange import Exchange
from .groups import Groups
from .sharding import ShardedCall


@dataclass(frozen=True)
class ModelDescription:
    """ComfyUI's config for a file, in two parts, because its `__getattr__` defeats pickle."""

    config_class: type
    config_fields: Options
    size: int


@dataclass
class OpenModel:
    path: str
    options: Options
    patches: Options = field(default_factory=dict)
    compute_dtype: torch.dtype | None = None
    plain: ModelPatcher | None = None
    patched: ModelPatcher | None = None

    def patcher(self) -> ModelPatcher:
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
    clock: Clock
    plan: ShardPlan
    spans: SpanSource | None
    runner: LocalBlockRunner
    constants: dict[tuple[Layout, Constant], torch.Tensor] = field(default_factory=dict)


class Worker:
    """`model` is the host's number for an open file."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._models: dict[int, OpenModel] = {}
        self._groups: dict[Layout, Groups] = {}
        self._runs: dict[int, RunState] = {}

    def open(self, model: int, path: str, options: Options) -> ModelDescription:
        self._models[model] = OpenModel(path, options)
        patcher = self._models[model].patcher()
        config = patcher.model.model_config
        return ModelDescription(type(config), vars(config), patcher.model_size())

    def forget(self, model: int) -> None:
        self.unload(model)
        self._models.pop(model, None)

    def patch(self, model: int, patches: Options, compute_dtype: torch.dtype | None) -> None:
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

    def begin_run(self, model: int, plan: ShardPlan, spans: SpanSource | None) -> None:
        runner = LocalBlockRunner(self._models[model].patcher().model, spans, {})
        if spans and runner.family:  # imports its library now, outside a model call's timeout
            spans.check(runner.family)
        self._runs[model] = RunState(clock_for(self._device), plan, spans, runner)

    def end_run(self, model: int) -> None:
        self._runs.pop(model, None)
        comfy.model_management.soft_empty_cache()  # the host's VAE is next

    def forward(self, model: int, request: ForwardRequest) -> ForwardAnswer:
        run, position = self._runs[model], request.position
        start, exchange = run.clock.mark(), Exchange(self._groups[request.layout], run.clock)
        x, keywords = self._inputs(run, request)
        timestep, control = request.timestep.to(self._device), request.control
        if position is not None:
            position = replace(position, timestep=position.timestep.to(self._device))
        shard = ShardedCall(run.plan, exchange, control)

        def forward(network: torch.nn.Module, options: Options) -> torch.Tensor:
            return network(x, timestep, control=control, transformer_options=options, **keywords)

        with shard.hook(self._models[model].patcher().model.diffusion_model):
            call = ModelCall(forward, request.options, keywords, position, shard)
            output, outcome = run.runner.run(call)
        end = run.clock.mark()
        run.clock.wait()
        run.clock.note_memory()
        is_first_of_lane = torch.distributed.get_rank() % request.layout.lane_size == 0
        return ForwardAnswer(
            compact(output) if is_first_of_lane else None,
            outcome,
            run.clock.milliseconds(start, end) - exchange.communication_ms(),
            run.clock.peak_memory(),
            run.spans.findings if run.spans else None,
        )

    def _inputs(self, run: RunState, request: ForwardRequest) -> tuple[torch.Tensor, Options]:
        for constant, tensor in request.constants.items():
            if tensor is None:
                del run.constants[request.layout, constant]
            else:
                run.constants[request.layout, constant] = tensor.to(self._device)
        channels, keywords = tree_map_only(
            Constant,
            lambda key: run.constants[request.layout, key],
            (request.further_channels, request.keywords),
        )
        x = request.x.to(self._device)
        return x if channels is None else torch.cat([x, channels], dim=1), keywords
