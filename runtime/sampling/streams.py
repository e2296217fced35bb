"""Which model calls, from one evaluation to the next, continue the same computation."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator

import torch
from comfy.samplers import CFGGuider

from ...cache_backends.jumps import JumpCounter
from ..options import Options


class Streams:
    """Numbers the streams of one run. A stream that misses an evaluation has ended."""

    def __init__(self, guider: CFGGuider) -> None:
        self._guider, self._cfg = guider, JumpCounter()
        self._cfg_jumps = 0
        self._count = 0
        self._control_chains = [chain for chain in control_ranges(guider) if len(chain) > 1]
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
        model: object,
        x: torch.Tensor,
        control: Options | None,
        options: Options,
        keywords: Options,
    ) -> int:
        if not self._current:  # not sooner: CFG Override sets it inside the evaluation
            self._cfg_jumps = self._cfg.count(getattr(self._guider, "cfg", None))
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
            self._active_controls(options),
            self._cfg_jumps,
            (x.shape, x.dtype, x.device),
        )
        self._occurrences[kind] += 1
        key = (kind, self._occurrences[kind])
        if key in self._previous:
            self._current[key] = self._previous[key]
        else:
            self._current[key], self._count = self._count, self._count + 1
        return self._current[key]

    def _active_controls(self, options: Options) -> tuple[bool, ...]:
        """Tells which ControlNets of a chain are in their range. The model sees only their sum."""
        if not self._control_chains:
            return ()
        sigma = float(options["sigmas"].flatten()[0])
        return tuple(
            start >= sigma >= end for chain in self._control_chains for start, end in chain
        )


def all_conds(guider: CFGGuider) -> list[Options]:
    return [cond for group in guider.conds.values() for cond in group or ()]


def control_ranges(guider: CFGGuider) -> Iterator[list[tuple[float, float]]]:
    """Gives, for each conditioning, the first and last sigma of each of its ControlNets."""
    for cond in all_conds(guider):
        ranges, control = [], cond.get("control")
        while control is not None:
            ranges.append(control.timestep_range or (math.inf, -math.inf))
            control = control.previous_controlnet
        yield ranges


def conditioning_label(options: Options) -> str:
    names = {0: "cond", 1: "uncond"}
    return "+".join(names.get(i, f"cond{i}") for i in sorted(options.get("cond_or_uncond", ())))
