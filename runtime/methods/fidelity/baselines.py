"""Remembers plain runs, so that trying another speed-up costs only the fast run."""

import hashlib
import math
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache

import torch
from torch.utils._pytree import tree_leaves

from ...options import Options
from ...reporting import journal
from ...reporting.graph import Graph
from ...sampling import core_caches
from ...sampling.job import SamplingJob
from ...sampling.plan import KEY

MOST_KEPT = 8  # A graph may have this many samplers.
TIMING = "SlipstreamStepTiming"
CORE_CACHES = ("EasyCache", "LazyCache")
PLAIN_VALUES = (str, bytes, int, float, Enum, uuid.UUID, torch.dtype, torch.device, type(None))


@dataclass(frozen=True)
class Baseline:
    latent: torch.Tensor  # on the CPU
    milliseconds: float


_identities: dict[int, str] = {}  # Each living object's is listed by its id.


def key_of(job: SamplingJob) -> str | None:
    """Returns a key that is equal for equal plain runs, or None where there is no graph.

    The graph tells of nodes that change an object in place. What the sampler was given tells of
    nodes that ran again, as after a file was overwritten or in a loop's next pass.
    """
    graph, sampler = Graph.running(), journal.executing_node()
    if graph is None or sampler is None:
        return None
    left_out = {*CORE_CACHES, *filter(None, job.passive_nodes)}
    digest = hashlib.sha256(graph.signatures(left_out, _fingerprint)(sampler).encode())
    digest.update(" ".join(_words_for(_given(job), set())).encode())
    return digest.hexdigest()


def _given(job: SamplingJob) -> list[object]:
    """ComfyUI makes a new `patches_uuid` whenever it loads the weights or adds a LoRA."""
    patcher, ours = job.guider.model_patcher, (KEY, *core_caches.WRAPPER_KEYS)
    conds = [
        [{name: value for name, value in cond.items() if name != "uuid"} for cond in each]
        for each in job.guider.original_conds.values()
    ]
    chains = (pair for wrappers in patcher.wrappers.values() for pair in wrappers.items())
    return [
        *(job.noise, job.latent_image, job.mask, job.sigmas),
        *(job.seed, job.cfg, conds, vars(job.sampler)),
        [each.patches_uuid for each in job.patchers],
        *(patcher.object_patches, core_caches.without(patcher.model_options)),
        [chain for key, chain in chains if key not in ours],
    ]


def _words_for(value: object, outer: set[int]) -> Iterator[str]:
    """Describes plain data by its content, and any other object by which one it is."""
    if isinstance(value, PLAIN_VALUES) or id(value) in outer:
        yield repr(value)
    elif type(value) is torch.Tensor and not (value.is_meta or value.is_nested or value.is_sparse):
        content = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        yield f"{value.shape} {hashlib.sha256(content.data).hexdigest()}"
    elif isinstance(value, dict | list | tuple | set):
        for each in value.items() if isinstance(value, dict) else value:
            yield from _words_for(each, outer | {id(value)})
    elif isinstance(value, torch.nn.Module) and hasattr(value, "sigma_max"):
        # A shift node after the cache makes an equal noise schedule whenever the cache changes.
        yield from _words_for(list(value.buffers()), outer)
    else:
        yield _identity(value)


def _identity(value: object) -> str:
    """Python uses an id again once its object is gone, and holding it might hold a model."""
    if id(value) not in _identities:
        try:
            weakref.finalize(value, _identities.pop, id(value)).atexit = False
        except TypeError:  # Its end cannot be seen, so it never counts as the same.
            return uuid.uuid4().hex
        _identities[id(value)] = uuid.uuid4().hex
    return _identities[id(value)]


def _fingerprint(node: Options) -> object:
    """Returns what tells ComfyUI that a node's file has changed. NaN means on every queue."""
    if node.get("class_type") == TIMING:
        return None
    values = tree_leaves(node.get("is_changed"))
    is_always_new = any(isinstance(value, float) and math.isnan(value) for value in values)
    return journal.executing_prompt() if is_always_new else values


@lru_cache(MOST_KEPT)
def _kept(key: str) -> list[Baseline]:
    """Returns the place for this key's plain run, which is empty until one has been made."""
    return []


def recall(key: str | None) -> Baseline | None:
    return next(iter(_kept(key)), None) if key else None


def remember(key: str | None, baseline: Baseline) -> None:
    if key:
        _kept(key)[:] = [baseline]
