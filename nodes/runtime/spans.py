"""Turns a cache's settings into a span of blocks, with a cache for each stream."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial

import torch

from ...cache_backends.cache_dit import CacheDiT, CacheDiTConfig, forced_steps, library
from ...cache_backends.coefficients import POLYNOMIALS, Polynomial
from ...cache_backends.decision import Reason, Reduce, SpanCache
from ...cache_backends.teacache import AUTO, SELF_CALIBRATING, TeaCache, TeaCacheConfig
from .blocks import Span
from .families.base import Family, ModelInputs

BlockCacheConfig = TeaCacheConfig | CacheDiTConfig


def check_fits(config: BlockCacheConfig, family: Family) -> None:
    """Raises if `config` cannot work on this model."""
    if isinstance(config, CacheDiTConfig):
        depth = len(family.block_keys())
        if config.Fn + config.Bn >= depth:
            raise ValueError(
                f"Fn ({config.Fn}) + Bn ({config.Bn}) leaves none of this model's {depth} blocks "
                f"to skip. Keep their sum under {depth}."
            )
        library()
    elif config.calibration is not None:
        if config.calibration.family != family.name:
            raise ValueError(
                f"The calibration is for {config.calibration.family}, not for {family.name}."
            )
    elif config.model_type not in (AUTO, SELF_CALIBRATING):
        polynomial = POLYNOMIALS.get(config.model_type)
        if polynomial is None or polynomial.family != family.name:
            raise ValueError(
                f"model_type {config.model_type!r} is not for this model, which is a "
                f"{family.name}. Set model_type to 'auto'."
            )


@dataclass(frozen=True)
class Place:
    """Where a model call stands in its run."""

    stream: int
    live_streams: frozenset[int]
    step: int
    inputs: ModelInputs
    timestep: torch.Tensor


class Spans:
    """One run's block caches. Plain data until the first call, so that workers can take it."""

    def __init__(self, config: BlockCacheConfig) -> None:
        self.notes: dict[str, None] = {}  # an ordered set
        self.polynomials: dict[str, str] = {}  # each one's signal
        self.config = config
        self._caches: dict[int, tuple[Hashable, SpanCache]] = {}

    def set_sigmas(self, sigmas: list[float], percent_to_sigma: Callable[[float], float]) -> None:
        """Before the first span: the part of the schedule that the sampler runs."""
        self._steps = len(sigmas) - 1
        if isinstance(self.config, CacheDiTConfig):
            self._forced = forced_steps(self.config, sigmas, percent_to_sigma)

    def keep_only(self, streams: frozenset[int]) -> None:
        for stream in set(self._caches) - streams:  # in place: another thread may be adding one
            del self._caches[stream]

    def span(self, place: Place, family: Family, reduce: Reduce | None = None) -> Span | Reason:
        """This call's span, or why it has none."""
        if self.config.is_off:
            return Reason.DISABLED
        self.keep_only(place.live_streams)
        config, last = self.config, len(family.block_keys()) - 1
        if place.stream not in self._caches:
            check_fits(config, family)  # a guider may run a second model under our options
        cache_for = partial(self._cache, place.stream)
        if isinstance(config, CacheDiTConfig):
            dit = partial(cache_for, partial(CacheDiT, config, self._forced))
            return Span(config.Fn, last - config.Bn, dit, config.cache_device, reduce=reduce)
        polynomial = self._polynomial(config, family, place.inputs)
        config = self._with_published_window(config, polynomial)
        tea = partial(cache_for, partial(TeaCache, config, polynomial, self._steps))
        kind = polynomial.signal if polynomial else family.default_signal
        signal = partial(family.signal, kind, timestep=place.timestep)
        return Span(0, last, tea, config.cache_device, signal, reduce)

    def _cache(self, stream: int, make: Callable[[], SpanCache], shapes: Hashable) -> SpanCache:
        """A new one when the tokens change in number, as they do under FluxKVCache."""
        if stream not in self._caches or self._caches[stream][0] != shapes:
            self._caches[stream] = (shapes, make())
        return self._caches[stream][1]

    def _with_published_window(
        self, config: TeaCacheConfig, polynomial: Polynomial | None
    ) -> TeaCacheConfig:
        """Where we chose the polynomial, and the user chose no window."""
        whole = (0.0, 1.0)
        if polynomial is None or polynomial.window == whole:
            return config
        is_named = polynomial is POLYNOMIALS.get(config.model_type)
        if is_named or (config.start_percent, config.end_percent) != whole:
            return config
        start, end = polynomial.window
        self.notes[f"It skipped only from {start:g} to {end:g}, the published window."] = None
        return replace(config, start_percent=start, end_percent=end)

    def _polynomial(
        self, config: TeaCacheConfig, family: Family, inputs: ModelInputs
    ) -> Polynomial | None:
        if config.calibration is not None:
            self.polynomials["your calibration"] = config.calibration.signal.value
            return config.calibration
        if config.model_type == AUTO:
            name = family.published_polynomial(inputs) or SELF_CALIBRATING
            if name == SELF_CALIBRATING:
                self.notes["No polynomial is known for this model, so none was borrowed."] = None
        else:
            name = family.corrected_polynomial(config.model_type, inputs)
            if name != config.model_type:
                self.notes[f"These inputs need {name}, which replaced {config.model_type}."] = None
        polynomial = POLYNOMIALS.get(name)
        self.polynomials[name] = (polynomial.signal if polynomial else family.default_signal).value
        suggested = polynomial.suggested_threshold if polynomial else None
        if suggested and config.rel_l1_thresh > 1.5 * suggested:
            self.notes[f"The threshold suggested for {name} is only {suggested}."] = None
        elif suggested and config.rel_l1_thresh < 0.5 * suggested:
            self.notes[f"The threshold suggested for {name} is as much as {suggested}."] = None
        return polynomial


def span_at(
    family: Family | None, spans: Spans | None, place: Place | None, reduce: Reduce | None = None
) -> Span | Reason:
    if spans is None:
        return Reason.NO_CACHE
    if family is None:
        return Reason.UNSUPPORTED_MODEL
    return Reason.OUTSIDE_GUIDER if place is None else spans.span(place, family, reduce)
