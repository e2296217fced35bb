"""What a worker process does. Each public method is a command from the host."""

from dataclasses import replace
from functools import partial

import comfy.model_management
import torch
from comfy.sd import VAE

from ...blocks.compiling import Compile
from ...blocks.spans import SpanSource
from ...cluster import file_identity
from ...models.shard_plan import ShardPlan
from ...options import Options
from ..constants import compact, to_device
from ..layout import REPLICATED, SHARDED, TENSOR_PARALLEL, Layout
from ..messages import ForwardAnswer, ForwardRequest, Loaded, Memory, ModelDescription
from ..weights.files import ModelFile, VaeFile
from ..weights.locations import local_path
from ..weights.replicated import ReplicatedWeights
from ..weights.sharded import ShardedWeights
from ..weights.tensor_parallel import DividedWeights
from .groups import Meeting, World
from .open_model import OpenModel, memory
from .run import WorkerRun
from .vae_rows import Rows


class Worker:
    """One rank's state. In commands, `model` and `vae` are the host's numbers for open files."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self.rank, self.device = rank, device
        self._world = World(rank, device)
        self._models: dict[int, OpenModel] = {}
        self._runs: dict[int, WorkerRun] = {}
        self._vaes: dict[int, VAE] = {}

    def listen(self, meeting: Meeting) -> int:
        return self._world.listen(meeting)

    def join(self, meeting: Meeting, layout: Layout) -> None:
        self._world.join(meeting, layout)

    def memory(self) -> Memory:
        return memory(self.device)

    def file_identity(self, path: str) -> tuple[str, str | None]:
        return local_path(path), file_identity(local_path(path))

    def open(self, model: int, file: ModelFile) -> ModelDescription:
        self._models[model] = OpenModel(replace(file, path=local_path(file.path)))
        return self._models[model].description(self.device)

    def forget(self, model: int) -> None:
        self.unload(model)
        self._models.pop(model, None)
        self._vaes.pop(model, None)

    def patch(self, model: int, patches: Options, compute_dtype: torch.dtype | None) -> None:
        self.unload(model)
        self._models[model] = replace(
            self._models[model], patches=patches, compute_dtype=compute_dtype
        )

    def load(self, model: int, how: str, layout: Layout, plan: ShardPlan, reserve: float) -> Loaded:
        """Loads the weights whole, or divided among the ranks of each lane, as `how` says."""
        entry = self._models[model]
        entry.load_again = partial(self.load, model, how, layout, plan, reserve)
        if entry.weights is None:
            self._make_room(entry.size / (1 if how == REPLICATED else layout.lane_size) + reserve)
            if how == SHARDED:
                group = self._world.lane(layout, "weights")
                entry.weights = ShardedWeights(entry.patcher(), group, reserve)
            elif how == TENSOR_PARALLEL:
                entry.weights = DividedWeights(entry.patcher(), plan, self._world.lane(layout))
            else:
                entry.weights = ReplicatedWeights(entry.patcher())
        entry.weights.load(reserve)
        return Loaded(entry.weights.size, entry.weights.on_device, entry.shapes)

    def unload(self, model: int, amount: float | None = None) -> int:
        """Frees `amount` bytes of the device, or all. Returns how many stay loaded."""
        entry = self._models.get(model)
        if entry and entry.weights and (amount is None or not entry.weights.offload(amount)):
            self._runs.pop(model, None)
            entry.unload()
        comfy.model_management.soft_empty_cache()
        return entry.weights.on_device if entry and entry.weights else 0

    def _make_room(self, needed: float) -> None:
        """Drops idle models, whose files stay mapped. ComfyUI would copy them into RAM."""
        for other in self._models.keys() - self._runs.keys():
            if comfy.model_management.get_free_memory(self.device) < needed:
                self.unload(other)

    def _weights(self, model: int) -> ReplicatedWeights:
        entry = self._models[model]
        if entry.weights is None and entry.load_again:  # it made room for another
            entry.load_again()
        assert entry.weights is not None
        return entry.weights

    def call(self, model: int, path: str, arguments: tuple[tuple[object, ...], Options]) -> object:
        """Runs one module of the network, outside a model call. Every rank must take part."""
        weights = self._weights(model)
        args, kwargs = to_device(arguments, self.device)
        result = weights.patcher.model.diffusion_model.get_submodule(path)(*args, **kwargs)
        weights.end_call()
        return None if self.rank else compact(result)

    def begin_run(
        self, model: int, plan: ShardPlan, spans: SpanSource | None, compile_one: Compile | None
    ) -> None:
        self._runs[model] = WorkerRun(self._weights(model), plan, spans, compile_one)

    def end_run(self, model: int) -> None:
        self._runs.pop(model, None)
        comfy.model_management.soft_empty_cache()  # the host's VAE is next

    def forward(self, model: int, request: ForwardRequest) -> ForwardAnswer:
        return self._runs[model].forward(self._world.groups(request.layout), request)

    def open_vae(self, vae: int, file: VaeFile) -> None:
        self._vaes[vae] = VaeFile(local_path(file.path)).load()

    def run_vae(
        self, vae: int, method: str, layout: Layout, rows: int, own: torch.Tensor
    ) -> torch.Tensor:
        """Encodes or decodes `own`, this rank's part of a picture whose latent has `rows` rows."""
        loaded = self._vaes[vae]
        network, own = loaded.first_stage_model, own.to(self.device, loaded.vae_dtype)
        if layout.lane_size > 1:
            network = Rows(self._world.lane(layout), rows).twin_of(network)
        estimate = getattr(loaded, f"memory_used_{method}")(own.shape, own.dtype)
        comfy.model_management.load_models_gpu([loaded.patcher], estimate, force_full_load=True)
        try:
            return compact(getattr(network, method)(own))
        finally:
            comfy.model_management.soft_empty_cache()
