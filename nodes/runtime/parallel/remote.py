"""The host's handle on a model that lives in the workers."""

import time
import weakref
from collections.abc import Hashable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch

from ....cache_backends.decision import Decision, Reason
from ..blocks import Verdict
from ..spans import Place, Spans
from . import refusals, wire
from .layout import Layout
from .messages import Answer, Request
from .pool import Pool, WorkerError, Workers

TICKET, LANE = "slipstream_ticket", "slipstream_lane"
LEAST_LOADING_SECONDS = 900.0  # a slow disk is no frozen worker
_model_numbers = count()


@dataclass
class Ticket:
    """Rides in a call's options from the run to the remote model, and takes the result back."""

    spans: Spans | None
    place: Place | None
    verdict: Verdict  # until the workers answer, that of a call which never reached the blocks
    communication_ms: float = 0.0
    layout: Layout | None = None
    peak_memory: dict[int, int] = field(default_factory=dict)  # by rank


class RemoteModel:
    whole: Layout  # every rank on one call
    split: Layout | None = None  # cond and uncond at once
    latent_channels: int

    def __init__(self, pool: Pool, path: str, options: dict[str, Any], timeout: float) -> None:
        self.pool, self.path, self.timeout = pool, path, timeout
        self.loaded_size = 0
        self._name = {"model": next(_model_numbers)}
        self._file = {"path": path, "options": options}
        self._workers: Workers | None = None  # the generation that has opened this model
        self._patches: Hashable = None
        self._sent: dict[Hashable, wire.SentConstants] | None = None  # during a run
        self._unanswered = 0  # the lanes of CFG parallel ask at the same time
        weakref.finalize(self, _forget, pool, self._name).atexit = False

    @property
    def _live(self) -> Workers | None:
        return self._workers if self._workers is self.pool.running else None

    def _ask(
        self, workers: Workers, command: str, ranks: range | None = None, **arguments: Any
    ) -> list[Any]:
        self._unanswered += 1
        timeout = self.timeout if command == "forward" else max(self.timeout, LEAST_LOADING_SECONDS)
        answers = workers.ask(command, self._name | arguments, timeout, ranks)
        self._unanswered -= 1
        return answers

    def open(self) -> tuple[Any, int]:
        """Loads the file in every worker. Returns ComfyUI's config for it, and its size."""
        workers = self.pool.started()
        description: tuple[Any, int] = self._ask(workers, "open", None, **self._file)[0]
        self._workers, self._patches, self._sent = workers, None, None
        return description

    def load(self, patcher: Any, reserve: float) -> None:
        if self._live is None:
            self.open()
        workers: Any = self._workers
        self.end_run()  # one that failed before ComfyUI could clean up after it
        if self._patches != patcher.patches_uuid:
            dtype = patcher.object_patches.get("manual_cast_dtype")
            with refusals.unsendable_weight_patches():
                workers.tell(
                    "patch", self._name | {"patches": patcher.patches, "compute_dtype": dtype}
                )
            self._patches = patcher.patches_uuid
        layouts = [self.whole, *filter(None, [self.split])]
        self.loaded_size = self._ask(workers, "load", layouts=layouts, reserve=reserve)[0]

    def unload(self, amount: float | None = None) -> int:
        """Returns how many bytes that freed on the first device, which the host shares."""
        before, self.loaded_size = self.loaded_size, 0
        if self._live is not None:
            # ComfyUI unloads outside prompts too, where an error would end its queue. A failure
            # has stopped the workers, which frees everything.
            with suppress(WorkerError):
                self.loaded_size = self._live.ask(
                    "unload", self._name | {"amount": amount}, self.timeout, interruptible=False
                )[0]
        return before - self.loaded_size

    def end_run(self) -> None:
        started, self._sent = self._sent is not None, None
        abandoned, self._unanswered = self._unanswered, 0
        if started and self._live is not None:
            if abandoned:  # they are still on the interrupted step
                self._live.tell("end_run", self._name)
            else:
                self._ask(self._live, "end_run")

    def forward(
        self, x: torch.Tensor, timestep: torch.Tensor, keywords: dict[str, Any]
    ) -> torch.Tensor:
        workers: Any = self._workers
        options, control = dict(keywords.pop("transformer_options")), keywords.pop("control", None)
        ticket = options.pop(TICKET, None) or Ticket(None, None, Verdict(Decision(Reason.NO_CACHE)))
        lane, waiting = options.pop(LANE, (0, None))
        layout = self.split if waiting is not None and self.split else self.whole
        plain_options = refusals.sendable_options(options, keywords, layout)
        if self._sent is None:
            self._sent = {}
            self._ask(workers, "begin_run", spans=ticket.spans)
        started = time.perf_counter()
        noisy, fixed = x[:, : self.latent_channels], x[:, self.latent_channels :]
        sent = self._sent.setdefault((layout, lane), wire.SentConstants())
        steady = sent.swap_out((fixed if fixed.numel() else None, keywords))
        request = Request(
            layout,
            lane,
            wire.compact(noisy),
            timestep,
            control,
            plain_options,
            ticket.place,
            *steady,
        )
        with waiting() if waiting else nullcontext():
            answers: list[Any] = self._ask(workers, "forward", layout.ranks(lane), request=request)
            elapsed_ms = (time.perf_counter() - started) * 1000
        _fill_in(ticket, request, answers, elapsed_ms)
        output: torch.Tensor = answers[0].output
        return output.to(x.device)


def remote_of(model: Any) -> RemoteModel | None:
    return getattr(model, "remote", None)


def _fill_in(ticket: Ticket, request: Request, answers: list[Answer], elapsed_ms: float) -> None:
    first = answers[0]
    ticket.verdict, ticket.layout = first.verdict, request.layout
    computing = sum(answer.busy_ms - answer.communication_ms for answer in answers) / len(answers)
    # Lanes run at once, so each accounts for its share of the step.
    ticket.communication_ms = max(0.0, elapsed_ms - computing) / request.layout.lanes
    ranks = request.layout.ranks(request.lane)
    ticket.peak_memory = {
        rank: answer.peak_memory for rank, answer in zip(ranks, answers, strict=True)
    }
    if ticket.spans is not None:
        ticket.spans.notes |= first.notes
        ticket.spans.polynomials |= first.polynomials


def _forget(pool: Pool, name: dict[str, int]) -> None:
    if pool.running is not None:
        pool.running.tell("forget", name)
