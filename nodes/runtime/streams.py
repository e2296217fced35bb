"""Which model calls, from one evaluation to the next, continue the same computation."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch


class Streams:
    """Numbers the streams of one run. A stream that misses an evaluation has ended."""

    def __init__(self) -> None:
        self._count = 0
        self._previous: dict[Hashable, int] = {}
        self._current: dict[Hashable, int] = {}
        self._occurrences: Counter[Hashable] = Counter()

    def next_evaluation(self) -> None:
        self._previous, self._current = self._current, {}
        self._occurrences.clear()

    def live(self) -> frozenset[int]:
        return frozenset([*self._previous.values(), *self._current.values()])

    def identify(
        self,
        model: Any,
        x: torch.Tensor,
        control: Any,
        options: dict[str, Any],
        keywords: dict[str, Any],
    ) -> int:
        window = options.get("context_window")
        kind = (
            id(model),
            tuple(options.get("uuids", ())),
            tuple(options.get("cond_or_uncond", ())),
            tuple(getattr(window, "index_list", ())),
            frozenset(options.get("patches_replace", {}).get("dit", ())),
            frozenset(options.get("patches", ())),
            frozenset(keywords),
            control is not None,
            (x.shape, x.dtype, x.device),
        )
        self._occurrences[kind] += 1
        key = (kind, self._occurrences[kind])
        if key in self._previous:
            self._current[key] = self._previous[key]
        else:
            self._current[key], self._count = self._count, self._count + 1
        return self._current[key]


def conditioning_label(options: dict[str, Any]) -> str:
    names = {0: "cond", 1: "uncond"}
    return "+".join(names.get(i, f"cond{i}") for i in sorted(options.get("cond_or_uncond", ())))
