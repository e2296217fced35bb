"""Keeps encoded images in RAM, keyed by content, and drops the least recently used first."""

import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdRef
from xxhash import xxh3_128_digest

ENTRY_BYTES = 2048  # a key and its bookkeeping, so that tiny results cannot pile up
PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)


def fingerprint(value: Any) -> Hashable:
    """Makes a key: from the content of tensors and plain data, and weakly from other objects."""
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().flatten().view(torch.uint8)
        return tuple(value.shape), value.dtype, xxh3_128_digest(data.numpy().data)
    if isinstance(value, Mapping):
        return tuple((name, fingerprint(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(fingerprint, value))
    if isinstance(value, PLAIN):
        return value
    try:
        return WeakIdRef(value)
    except TypeError:
        return repr(value)


class Key(NamedTuple):
    encoder: Hashable
    item: Hashable


@dataclass(frozen=True)
class _Kept:
    tensor: torch.Tensor
    home: torch.device


@dataclass(frozen=True)
class Entry:
    kept: Any
    size: int
    milliseconds: float  # what encoding it took

    @classmethod
    def of(cls, result: Any, milliseconds: float) -> "Entry":
        def keep(tensor: torch.Tensor) -> _Kept:
            return _Kept(tensor.detach().to("cpu", copy=True), tensor.device)

        kept = tree_map_only(torch.Tensor, keep, result)
        size = sum(leaf.tensor.nbytes for leaf in tree_leaves(kept) if isinstance(leaf, _Kept))
        return cls(kept, size + ENTRY_BYTES, milliseconds)

    def copy(self) -> Any:
        return tree_map_only(_Kept, lambda kept: kept.tensor.to(kept.home, copy=True), self.kept)


class Store:
    def __init__(self) -> None:
        self._entries: LRUCache[Key, Entry] = LRUCache(0)
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return int(self._entries.currsize)

    @property
    def limit(self) -> int:
        return int(self._entries.maxsize)

    def resize(self, limit: int) -> None:
        with self._lock:
            old, self._entries = self._entries, LRUCache(limit, lambda entry: entry.size)
        while old:
            key, entry = old.popitem()  # oldest first, so the order stays
            if _is_alive(key.encoder):
                self.put(key, entry)

    def tidy(self) -> None:
        """Drops what came from encoders that are gone."""
        if not self._lock.locked():  # the garbage collector may call this from inside the store
            self.resize(self.limit)

    def get(self, key: Key) -> Entry | None:
        with self._lock:
            return self._entries.get(key)

    def put(self, key: Key, entry: Entry) -> bool:
        """Stores the entry unless it is larger than the whole store, and returns whether it did."""
        with self._lock:
            if fits := entry.size <= self.limit:
                self._entries[key] = entry
        return fits


def _is_alive(part: Hashable) -> bool:
    if isinstance(part, tuple):
        return all(map(_is_alive, part))
    return not isinstance(part, WeakIdRef) or part() is not None
