"""Answers an encoder's call from the store, and encodes only the items that are not in it."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import comfy.model_management
import torch

from ....cache_backends.encodings import Entry, Key, Store, fingerprint
from ...devices import random_state, wait_for, with_its_siblings
from ...reporting import journal
from ...reporting.events import PageEvents
from ...reporting.graph import NodeOrigin
from ...reporting.records import EncodeTally, Note, method_report

RANDOM = "it draws random samples, so it was left uncached"
TOO_LARGE = "a result is larger than the whole store. Raise max_size_mb"

Encoded = TypeVar("Encoded")

_stores: weakref.WeakValueDictionary[str | None, Store] = weakref.WeakValueDictionary()  # by node
# ComfyUI drops a node's outputs before it runs the node again, as when a LoRA before it changes.
_newest: deque[Store] = deque(maxlen=2)


def store_for(node: str | None, limit: int) -> Store:
    store = _stores.setdefault(node, Store())
    store.resize(limit)
    if store not in _newest:
        _newest.append(store)
    return store


def _tidy_stores() -> None:
    for store in list(_stores.values()):
        store.tidy()


def tidy_after(network: torch.nn.Module) -> None:
    """Arranges for a network's stored results to be freed when ComfyUI lets go of the network."""
    weakref.finalize(network, _tidy_stores).atexit = False


@dataclass(frozen=True)
class Lookup:
    """The access that one of a node's encoders has to the node's store."""

    store: Store
    origin: NodeOrigin
    encoder: str  # the node's input

    def results(
        self,
        identity: object,
        items: Sequence[object],
        encode: Callable[[list[int]], Sequence[Encoded]],
        objections: Sequence[str] = (),
    ) -> list[Encoded]:
        """Returns one result for each item, from the store where possible.

        `encode` computes the missing ones, given their positions. If it adds a reason to
        `objections`, they are not stored.
        """
        started, encoder = time.perf_counter(), fingerprint(identity)
        keys = [Key(encoder, fingerprint(item)) for item in items]
        entries = [self.store.get(key) for key in keys]
        results = {index: entry.copy() for index, entry in enumerate(entries) if entry}
        missing = [index for index, entry in enumerate(entries) if entry is None]
        encoding_ms, warning = 0.0, None
        if missing:
            fresh, encoding_ms, is_random = _watched(encode, missing)
            warning = RANDOM if is_random else next(iter(objections), None)
            for index, result in zip(missing, fresh, strict=True):
                results[index] = result
                if is_random or objections:
                    continue
                if not self.store.put(keys[index], Entry.of(result, encoding_ms / len(missing))):
                    warning = TOO_LARGE
        own_ms = (time.perf_counter() - started) * 1000 - encoding_ms
        saved_ms = sum(entry.milliseconds for entry in entries if entry) - own_ms
        self.report(len(items) - len(missing), len(missing), saved_ms, warning)
        return [results[index] for index in range(len(items))]

    def report(self, hits: int, misses: int, saved_ms: float, warning: str | None) -> None:
        """Adds one call to this prompt's tally."""
        node = self.origin.node_id()
        if earlier := journal.tally_of(node, self.encoder):
            hits, misses = hits + earlier["hits"], misses + earlier["misses"]
            saved_ms, warning = saved_ms + earlier["saved_ms"], warning or earlier["cause"]
        saving = f", saving about {saved_ms / 1000:.2f} s" if hits and saved_ms > 0 else ""
        text = f"Encode Cache ({self.encoder}): {hits} reused, {misses} encoded{saving}."
        notes = [Note(f"{warning}.", is_warning=True)] if warning else []
        tally: EncodeTally = {
            "node": node,
            "encoder": self.encoder,
            "hits": hits,
            "misses": misses,
            "saved_ms": round(saved_ms, 3),
            "stored_bytes": self.store.size,
            "cause": warning,
            **method_report(text, *notes),
        }
        journal.set_tally(tally)
        journal.log(tally)
        PageEvents([node]).send("encode", tally)


def _watched(
    encode: Callable[[list[int]], Sequence[Encoded]], positions: list[int]
) -> tuple[Sequence[Encoded], float, bool]:
    """Returns the results, how long they took, and whether random numbers were drawn for them."""
    device = comfy.model_management.get_torch_device()
    devices = with_its_siblings(device)
    before, started = random_state(*devices), time.perf_counter()
    results = encode(positions)
    wait_for(device)
    elapsed_ms = (time.perf_counter() - started) * 1000
    is_same = map(torch.equal, before.values(), random_state(*devices).values())
    return results, elapsed_ms, not all(is_same)
