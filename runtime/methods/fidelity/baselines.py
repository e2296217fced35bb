"""Remembers plain runs, so that trying another speed-up costs only the fast run."""

import hashlib
import math
from collections import Counter, OrderedDict
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from ...options import Options
from ...reporting import journal
from ...reporting.graph import Graph
from ...sampling.job import SamplingJob

MOST_KEPT = 8  # A graph may have this many samplers.
TIMING = "SlipstreamStepTiming"
CORE_CACHES = ("EasyCache", "LazyCache")


@dataclass(frozen=True)
class Baseline:
    latent: torch.Tensor  # on the CPU
    milliseconds: float


_kept: OrderedDict[str, Baseline] = OrderedDict()
_runs: Counter[tuple[str | None, str]] = Counter()  # by prompt and node


def key_of(job: SamplingJob) -> str | None:
    """Returns a key that is equal for equal plain runs, or None where there is no graph."""
    graph, sampler = Graph.running(), journal.executing_node()
    if graph is None or sampler is None:
        return None
    left_out = {*CORE_CACHES, *filter(None, job.passive_nodes)}
    digest = hashlib.sha256(graph.signatures(left_out, _fingerprint)(sampler).encode())
    # A node may sample often, as for each prompt of a list or each cell of a plot.
    digest.update(f"{_count_run(sampler)} {job.seed} {job.cfg}".encode())
    for tensor in (job.noise, job.latent_image, job.mask, job.sigmas):
        if tensor is not None:
            digest.update(tensor.float().cpu().numpy().tobytes())
    return digest.hexdigest()


def _count_run(sampler: str) -> int:
    """Returns the number of this run among this node's runs in this prompt."""
    prompt = journal.executing_prompt()
    if any(earlier != prompt for earlier, _ in _runs):
        _runs.clear()
    _runs[prompt, sampler] += 1
    return _runs[prompt, sampler]


def _fingerprint(node: Options) -> object:
    """Returns what tells ComfyUI that a node's file has changed. NaN means on every queue."""
    if node.get("class_type") == TIMING:
        return None
    values = tree_leaves(node.get("is_changed"))
    is_always_new = any(isinstance(value, float) and math.isnan(value) for value in values)
    return journal.executing_prompt() if is_always_new else values


def recall(key: str | None) -> Baseline | None:
    if key is None or key not in _kept:
        return None
    _kept.move_to_end(key)
    return _kept[key]


def remember(key: str | None, baseline: Baseline) -> None:
    if key is not None:
        _kept[key] = baseline
        while len(_kept) > MOST_KEPT:
            _kept.popitem(last=False)
