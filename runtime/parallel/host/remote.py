"""The host's handle on a model that lives in the workers."""

import time
import weakref
from collections.abc import Hashable
from contextlib import nullcontext, suppress
from functools import partial
from itertools import count
from typing import NoReturn

import torch
from comfy.model_patcher import ModelPatcher

from ...blocks.spans import SpanSource
from ...models.family import Family
from ...models.shard_plan import ShardPlan
from ...options import Options
from ..constants import SentConstants, compact
from ..layout import Layout
from ..messages import ForwardRequest
from ..transport.executor import Command, Result
from ..worker.worker import ModelDescription, Worker
from . import refusals
from .pool import Pool, WorkerError, Workers
from .remote_calls import LANE, REMOTE_CALL, RemoteBlockRunner, RemoteCall

LEAST_LOADING_SECONDS = 900.0  # a slow disk is no frozen worker
_model_numbers = count()


class RemoteModel:
    # The loader sets these once `open` has shown what the model is.
    family: Family
    plan: ShardPlan
    latent_channels: int
    whole: Layout  # every rank on one call
    split: Layout | None = None  # cond and uncond at once

    def __init__(self, pool: Pool, path: str, options: Options, timeout: float) -> None:
        self.path, self.devices, self.loaded_size = path, pool.devices, 0
        self._pool, self._options, self._timeout = pool, options, timeout
        self._number = next(_model_numbers)
        self._patches: Hashable = None
        self._sent: dict[Hashable, SentConstants] | None = None  # during a run
        self._unanswered = 0  # the lanes of CFG parallel ask at the same time
        weakref.finalize(self, _forget, pool, self._number).atexit = False

    def block_runner(self, spans: SpanSource | None) -> RemoteBlockRunner:
        return RemoteBlockRunner(self.family, spans)

    def refuse(self, what: str, remedy: str) -> NoReturn:
        refusals.refuse(what, remedy)

    def open(self) -> ModelDescription:
        """Loads the file in every worker."""
        workers = self._pool.started()
        command = partial(Worker.open, model=self._number, path=self.path, options=self._options)
        description = workers.run(command, max(self._timeout, LEAST_LOADING_SECONDS))[0]
        self._workers: Workers = workers  # the generation that has this model open
        self._patches = self._sent = None
        return description

    @property
    def _is_open(self) -> bool:
        return self._workers is self._pool.running

    def _run(
        self, command: Command[Result], timeout: float | None = None, ranks: range | None = None
    ) -> list[Result]:
        self._unanswered += 1
        timeout = timeout or max(self._timeout, LEAST_LOADING_SECONDS)
        results = self._workers.run(command, timeout, ranks)
        self._unanswered -= 1
        return results

    def load(self, patcher: ModelPatcher, reserve: float) -> None:
        if not self._is_open:
            self.open()
        self.end_run()  # one that failed before ComfyUI could clean up after it
        model = self._number
        if self._patches != patcher.patches_uuid:
            dtype = patcher.object_patches.get("manual_cast_dtype")
            with refusals.unsendable_weight_patches():
                self._workers.submit(
                    partial(Worker.patch, model=model, patches=patcher.patches, compute_dtype=dtype)
                )
            self._patches = patcher.patches_uuid
        layouts = [self.whole, self.split] if self.split else [self.whole]
        load = partial(Worker.load, model=model, layouts=layouts, reserve=reserve)
        self.loaded_size = self._run(load)[0]

    def unload(self, amount: float | None = None) -> int:
        """Returns how many bytes that freed on the first device, which the host shares."""
        before, self.loaded_size = self.loaded_size, 0
        if self._is_open:
            # ComfyUI unloads outside prompts too, where an error would end its queue. A failure
            # has stopped the workers, which frees everything.
            with suppress(WorkerError):
                unload = partial(Worker.unload, model=self._number, amount=amount)
                self.loaded_size = self._workers.run(unload, self._timeout, interruptible=False)[0]
        return before - self.loaded_size

    def end_run(self) -> None:
        has_begun, self._sent = self._sent is not None, None
        abandoned, self._unanswered = self._unanswered, 0
        if has_begun and self._is_open:
            end = partial(Worker.end_run, model=self._number)
            if abandoned:  # they are still on the interrupted step
                self._workers.submit(end)
            else:
                self._run(end)

    def forward(self, x: torch.Tensor, timestep: torch.Tensor, keywords: Options) -> torch.Tensor:
        options, control = dict(keywords.pop("transformer_options")), keywords.pop("control", None)
        call: RemoteCall = options.pop(REMOTE_CALL, None) or RemoteCall(None, None)
        lane, others_may_run = options.pop(LANE, (0, None))
        layout = self.split if others_may_run and self.split else self.whole
        options = refusals.sendable_options(options, keywords, self.plan, layout)
        if self._sent is None:
            self._sent = {}
            self._run(
                partial(Worker.begin_run, model=self._number, plan=self.plan, spans=call.spans)
            )
        started = time.perf_counter()
        noisy, further = x[:, : self.latent_channels], x[:, self.latent_channels :]
        sent = self._sent.setdefault((layout, lane), SentConstants())
        (channels, keywords), constants = sent.swap_out(
            (further if further.numel() else None, keywords)
        )
        request = ForwardRequest(
            *(layout, compact(noisy), timestep, control, options, call.position),
            *(channels, keywords, constants),
        )
        with others_may_run() if others_may_run else nullcontext():
            forward = partial(Worker.forward, model=self._number, request=request)
            answers = self._run(forward, self._timeout, layout.ranks(lane))
            elapsed_ms = (time.perf_counter() - started) * 1000
        call.take(answers, layout, lane, elapsed_ms)
        assert answers[0].output is not None
        return answers[0].output.to(x.device)


def _forget(pool: Pool, model: int) -> None:
    if workers := pool.running:
        workers.submit(partial(Worker.forget, model=model))
