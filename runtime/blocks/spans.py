"""A span of blocks that a cache may skip, and where a model call gets one from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch

from ...cache_backends.decision import Reason, SpanCache
from ..models.family import BlockArgs, Family, ModelInputs
from ..reporting.records import Note


@dataclass(frozen=True)
class Span:
    """Blocks `first` to `last`, and the cache that may stand in for them."""

    first: int
    last: int
    cache_for: Callable[[Hashable], SpanCache]  # from the shapes of the first block's tokens
    cache_device: str
    # The cache decides on this signal or, without one, on what the blocks before the span added.
    signal: Callable[[BlockArgs], torch.Tensor] | None = None


@dataclass(frozen=True)
class CallPosition:
    """Where a model call stands in its run."""

    stream: int
    live_streams: frozenset[int]
    step: int
    inputs: ModelInputs
    timestep: torch.Tensor


@dataclass
class Findings:
    """What a block cache learned from the model, for the report. Workers send theirs back."""

    notes: dict[Note, None] = field(default_factory=dict)  # an ordered set
    details: dict[str, str] = field(default_factory=dict)

    def note(self, text: str, is_warning: bool = False) -> None:
        self.notes[Note(text, is_warning)] = None

    def update(self, other: "Findings") -> None:
        self.notes |= other.notes
        self.details |= other.details


class SpanSource(ABC):
    """One run's block caches, one for each stream.

    It is plain data until the first model call, so that workers can take a copy.
    """

    def __init__(self, name: str, is_off: bool) -> None:
        self.name, self.is_off = name, is_off
        self.findings = Findings()
        self._caches: dict[int, tuple[Hashable, SpanCache]] = {}

    @abstractmethod
    def check(self, family: Family) -> None:
        """Raises if the cache cannot work on this model."""

    @abstractmethod
    def new_span(self, position: CallPosition, family: Family) -> Span: ...

    def span(self, position: CallPosition | None, family: Family | None) -> Span | Reason:
        """Returns the span that this call may skip, or the reason why it has none."""
        if family is None:
            return Reason.UNSUPPORTED_MODEL
        if position is None:
            return Reason.OUTSIDE_GUIDER
        if self.is_off:
            return Reason.DISABLED
        self.keep_only(position.live_streams)
        if position.stream not in self._caches:
            self.check(family)  # a guider may run a second model under our options
        return self.new_span(position, family)

    def cache_finder(
        self, stream: int, new_cache: Callable[[], SpanCache]
    ) -> Callable[[Hashable], SpanCache]:
        """Makes a `Span.cache_for`, which starts a new cache whenever the tokens' shapes change."""

        def cache_for(shapes: Hashable) -> SpanCache:
            if stream not in self._caches or self._caches[stream][0] != shapes:
                self._caches[stream] = (shapes, new_cache())
            return self._caches[stream][1]

        return cache_for

    def keep_only(self, streams: frozenset[int]) -> None:
        for stream in set(self._caches) - streams:
            self._caches.pop(stream, None)  # in place: another thread may be adding one
