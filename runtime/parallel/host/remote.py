"""The host's handle on a model that lives in the workers."""

import time
import weakref
from collections.abc import Hashable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

import comfy.model_management
import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from torch.utils._pytree import tree_leaves

from ...blocks.compiling import SETTINGS, Compile, block_compiler
from ...blocks.spans import SpanSource
from ...options import Options
from ..constants import SentConstants, compact, to_device
from ..layout import REPLICATED
from ..messages import ForwardRequest, Latent, ModelDescription
from ..refusal import refuse
from ..transport.executor import Command, Result
from ..weights.files import ModelFile
from ..weights.locations import portable_path
from ..worker.worker import Worker
from . import weightless
from .arrangement import Machines, Settings, arrange, check_ram, common_dtypes
from .calls import refusals
from .calls.remote_calls import LANE, REMOTE_CALL, WHY_NOT_SPLIT, RemoteBlockRunner, RemoteCall
from .pool import Pool
from .workers import LEAST_LOADING_SECONDS, MODEL_LOADER, WorkerError, Workers


class RemoteModel:
    patcher: "weakref.ref[ModelPatcher]"  # the loader's own, which every clone keeps alive
    refuse = staticmethod(refuse)

    def __init__(self, pool: Pool, file: ModelFile, settings: Settings) -> None:
        self.path, self.settings, self.loaded_size = file.path, settings, 0
        self._pool, self._file, self._number = pool, file, pool.new_number(self)
        self.least_reserve = 0.0  # for sampling, on one device
        self._compile: Compile | None = None
        self._unwidened: dict[str, torch.Size] = {}
        self._unanswered = 0  # the lanes of CFG parallel ask at the same time
        self._open()
        model = weightless.build(self.description)
        self.family, self._plan = refusals.sharded_family(model)
        self._arrange()
        self.model: BaseModel = model
        vars(model)["remote"] = self
        weightless.lead_to_workers(self.family, self.forward, self.call)

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(map(str, self.workers.ranks))

    def block_runner(self, spans: SpanSource | None) -> RemoteBlockRunner:
        return RemoteBlockRunner(self.family, spans)

    def _open(self) -> None:
        """Has every worker map the file."""
        self.workers: Workers = self._pool.started(self._number, self.settings.timeout)
        self._patches: Hashable = None
        self._sent: dict[Hashable, SentConstants] | None = None  # during a run
        self.loaded_size, self._compute_dtype = 0, None
        self.workers.check_file(self.path, self.settings.timeout)
        found = self._open_file(self._file)
        if dtypes := common_dtypes(found):
            options = self._file.options | {"dtype": dtypes[0]}
            found = self._open_file(replace(self._file, options=options))
            self._compute_dtype = found[0].config_fields["manual_cast_dtype"] = dtypes[1]
        self.description = found[0]

    def _open_file(self, file: ModelFile) -> list[ModelDescription]:
        file = replace(file, path=portable_path(file.path))
        return self._run(partial(Worker.open, model=self._number, file=file), node=MODEL_LOADER)

    def _machines(self, interruptible: bool = True) -> Machines:
        timeout = self.settings.timeout
        memory = self.workers.run(Worker.memory, timeout, None, interruptible, loads=interruptible)
        return Machines(self.workers.ranks, memory)

    def _arrange(self) -> None:
        machines = self._machines()
        self.arrangement = arrange(
            self.settings, self.description, self.family, self._plan, machines
        )
        self.size = self.arrangement.size
        check_ram(self.arrangement, self.description, machines)

    @property
    def _is_open(self) -> bool:
        return self.workers is self._pool.running(self.settings.timeout)

    def _run(
        self, command: Command[Result], ranks: range | None = None, node: str | None = None
    ) -> list[Result]:
        """Runs a command on `ranks`. Without them it runs on all, and gets the time of a load."""
        self._unanswered += 1
        results = self.workers.run(
            command, self.settings.timeout, ranks, loads=ranks is None, node=node
        )
        self._unanswered -= 1
        return results

    def load(self, patcher: ModelPatcher, reserve: float) -> None:
        """Loads and patches the weights in the workers. A ControlNet may ask for it in mid-run."""
        if not self._is_open:
            try:
                self._open()
                self._arrange()  # a cluster may have placed them elsewhere
            except BaseException:
                self.workers.close()  # or the next prompt would take the file for open
                raise
        model, arrangement = self._number, self.arrangement
        token_shares = arrangement.holders.ulysses * arrangement.holders.ring
        reserve = max(reserve, self.least_reserve) / token_shares
        if not self.loaded_size:
            self._pool.started(self._number, self.settings.timeout)
            check_ram(arrangement, self.description, self._machines(), reserve)
        settings = patcher.model_options.get(SETTINGS)
        self._compile = block_compiler(settings) if settings else None
        if self._patches != patcher.patches_uuid:
            dtype = patcher.object_patches.get("manual_cast_dtype") or self._compute_dtype
            patch = partial(Worker.patch, model=model, patches=patcher.patches, compute_dtype=dtype)
            with refusals.unsendable_weight_patches():
                self.workers.submit(patch, max(self.settings.timeout, LEAST_LOADING_SECONDS))
            self._patches = patcher.patches_uuid
        if arrangement.weights != REPLICATED:
            self.workers.join(arrangement.holders, self.settings.timeout)
        load = partial(Worker.load, model=model, how=arrangement.weights, plan=self._plan)
        loaded = self._run(partial(load, layout=arrangement.holders, reserve=reserve))[0]
        self.size, self.loaded_size = loaded.size, loaded.on_device
        self._widen(loaded.shapes)

    def _widen(self, shapes: dict[str, torch.Size]) -> None:
        """Gives our stand-in weights the shapes that LoRAs made, by which ComfyUI sizes inputs."""
        for key, shape in self._unwidened.items():
            weightless.set_shape(self.model, key, shape)
        self._unwidened = {k: weightless.set_shape(self.model, k, s) for k, s in shapes.items()}

    def unload(self, amount: float | None = None) -> int:
        """Unloads `amount` bytes or all, and returns the bytes freed on the first device."""
        before, self.loaded_size = self.loaded_size, 0
        if self._is_open:
            # ComfyUI unloads outside prompts too, where an error would end its queue. A failure
            # has stopped the workers, which frees everything.
            with suppress(WorkerError):
                if amount and self._machines(interruptible=False).lack_of_ram(2 * int(amount)):
                    amount = None  # each worker would keep a copy of what it offloads
                unload = partial(Worker.unload, model=self._number, amount=amount)
                left = self.workers.run(unload, self.settings.timeout, interruptible=False)
                are_alike = all(left) or not any(left)
                self.loaded_size = left[0] if are_alike else 0
                if not are_alike:
                    self.unload()
        if not self.loaded_size:
            self._sent = None
            self._widen({})
            self._pool.release(self._number)
        return before - self.loaded_size

    def end_run(self) -> None:
        has_begun, self._sent = self._sent is not None, None
        abandoned, self._unanswered = self._unanswered, 0
        if has_begun and self._is_open:
            end = partial(Worker.end_run, model=self._number)
            if abandoned:  # they are still on the interrupted step
                self.workers.submit(end, max(self.settings.timeout, LEAST_LOADING_SECONDS))
            else:
                self._run(end)

    def call(self, path: str, /, *args: object, **kwargs: object) -> object:
        """Runs one layer in the workers, as when ComfyUI embeds the prompt before sampling."""
        if not (self.loaded_size and self._is_open):
            comfy.model_management.load_models_gpu([self.patcher()])
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        arguments = compact((args, kwargs))
        result = self._run(partial(Worker.call, model=self._number, path=path, arguments=arguments))
        return to_device(result[0], tensors[0].device if tensors else "cpu")

    def forward(self, x: Latent, timestep: torch.Tensor, keywords: Options) -> Latent:
        options, control = dict(keywords.pop("transformer_options")), keywords.pop("control", None)
        call: RemoteCall = options.pop(REMOTE_CALL, None) or RemoteCall(None, None)
        lane, others_may_run = options.pop(LANE, (0, None))
        layout = self.arrangement.holders if others_may_run else self.arrangement.whole
        why_not_split = options.pop(WHY_NOT_SPLIT, None)
        keywords = refusals.sendable_keywords(keywords, options, self._plan)
        options = refusals.sendable_options(options, layout)
        self.workers.join(layout, self.settings.timeout)
        if self._sent is None:
            self._sent = {}
            begin = partial(Worker.begin_run, model=self._number, plan=self._plan)
            self._run(partial(begin, spans=call.spans, compile_one=self._compile))
        started, device, further = time.perf_counter(), tree_leaves(x)[0].device, None
        channels = self.model.latent_format.latent_channels
        if isinstance(x, torch.Tensor) and x.shape[1] > channels:
            x, further = x[:, :channels], x[:, channels:]
        sent = self._sent.setdefault((layout, lane), SentConstants())
        (further_channels, keywords), constants = sent.swap_out((further, keywords))
        request = ForwardRequest(
            *(layout, compact(x), timestep, control, options),
            *(call.position, further_channels, keywords, constants),
        )
        with others_may_run() if others_may_run else nullcontext():
            forward = partial(Worker.forward, model=self._number, request=request)
            answers = self._run(forward, layout.ranks(lane), MODEL_LOADER)
            elapsed_ms = (time.perf_counter() - started) * 1000
        in_use = layout if others_may_run else replace(layout, lanes=1)
        call.take(answers, in_use, lane, elapsed_ms, why_not_split)
        return to_device(answers[0].output, device)
