"""Times a whole queue by stage, and sends that to the page after each node."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import comfy.model_management
from comfy.model_patcher import ModelPatcher
from comfy_execution.progress import (
    NodeProgressState,
    ProgressHandler,
    add_progress_handler,
    get_progress_state,
)

from . import journal
from .events import prompt_server
from .graph import Graph, schema_of
from .ratios import sampling_ms, with_sampling_alone
from .report import with_measured_speedup
from .stages import STAGES, stage_of

NAME = "slipstream"
LEAST_SHARE = 0.1  # A model counts as loaded when this share of it was brought to its device.

Model = tuple[str, int]  # They are its name and its size.
_loaded_before: set[Model] = set()


def time_this_queue() -> None:
    """ComfyUI drops its progress handlers with each prompt, so nothing outlives the queue."""
    if prompt_server() and NAME not in get_progress_state().handlers:
        add_progress_handler(QueueClock())


class QueueClock(ProgressHandler):
    def __init__(self) -> None:
        super().__init__(NAME)
        self._times = dict.fromkeys(STAGES, 0.0)
        self._stage, self._since = "other", time.perf_counter()
        self._held, self._loaded_again = _bytes_held(), list[str]()
        _loaded_before.update(self._held)

    def start_handler(self, node_id: str, state: NodeProgressState, prompt_id: str) -> None:
        with self._sparing_the_queue():
            node = Graph(get_progress_state().dynprompt).node(node_id)
            self._enter(_stage_of_class(node["class_type"]))

    def finish_handler(self, node_id: str, state: NodeProgressState, prompt_id: str) -> None:
        with self._sparing_the_queue():
            self._finish_node(prompt_id)

    @contextmanager
    def _sparing_the_queue(self) -> Iterator[None]:
        """An error in a handler, as over another pack's odd model, would end ComfyUI's thread."""
        try:
            yield
        except Exception:
            journal.logger.warning("Slipstream could not time a node's stage.", exc_info=True)

    def _finish_node(self, prompt_id: str) -> None:
        self._enter("other")
        held = _bytes_held()
        for (name, size), now in held.items():
            is_loaded = now - self._held.get((name, size), 0) > LEAST_SHARE * size
            if is_loaded and (name, size) in _loaded_before and name not in self._loaded_again:
                self._loaded_again.append(name)
        self._held = held
        _loaded_before.update(held)
        server = prompt_server()
        message = {"prompt_id": prompt_id, **self._summary(prompt_id)}
        server.send_sync("slipstream.stages", message, server.client_id)

    def _enter(self, stage: str) -> None:
        now = time.perf_counter()
        self._times[self._stage] += (now - self._since) * 1000
        self._stage, self._since = stage, now

    def _summary(self, prompt_id: str) -> dict[str, object]:
        runs, total = journal.runs_of(prompt_id), sum(self._times.values())
        times = with_sampling_alone(self._times, runs, ("loading_ms", "warmup_ms", "extra_ms"))
        lossy = [with_measured_speedup(run, runs) for run in runs if run["lossy"]]
        speedups = [run["measured_speedup"] or run["estimated_speedup"] or 1 for run in lossy]
        saved = sum(sampling_ms(run) * (x - 1) for run, x in zip(lossy, speedups, strict=True))
        saved -= sum(run["extra_ms"] for run in runs)
        return {
            "stages_ms": times,
            "extra_ms": sum(run["extra_ms"] for run in runs),
            "speedup": 1 + saved / total if lossy else None,
            "is_measured": all(run["measured_speedup"] for run in lossy),
            "loaded_again": list(self._loaded_again),
        }


@cache
def _stage_of_class(class_type: str) -> str:
    return stage_of(schema_of(class_type))


def _bytes_held() -> dict[Model, int]:
    """Returns how much of each model is on the device that runs it."""
    patchers = filter(None, comfy.model_management.loaded_models())
    return {
        (file_name(each) or type(each.model).__name__, each.model_size()): each.loaded_size()
        for each in patchers
    }


def file_name(patcher: ModelPatcher) -> str:
    """Returns the model's file, where its loader recorded how to load it again."""
    _, arguments, *_ = getattr(patcher, "cached_patcher_init", None) or (None, ())
    return Path(arguments[0]).name if arguments and isinstance(arguments[0], str) else ""
