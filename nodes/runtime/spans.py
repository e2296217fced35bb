"""Turns a cache's settings into a span of blocks, with a cache for each stream."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from ...cache_backends.cache_dit import CacheDiT, CacheDiTConfig, forced_steps, library
from ...cache_backends.coefficients import POLYNOMIALS, Polynomial
from ...cache_backends.decision import Reason, Reduce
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

    def __init__(
        self,
        config: BlockCacheConfig,
        sigmas: list[float],
        percent_to_sigma: Callable[[float], float],
    ) -> None:
        self.notes: dict[str, None] = {}  # an ordered set
        self.polynomials: dict[str, str] = {}  # each one's signal
        self.config = config
        self._steps = len(sigmas) - 1
        self._caches: dict[int, TeaCache | CacheDiT] = {}
        if isinstance(config, CacheDiTConfig):
            self._forced = forced_steps(config, sigmas, percent_to_sigma)

    def keep_only(self, streams: frozenset[int]) -> None:
        self._caches = {
            stream: cache for stream, cache in self._caches.items() if stream in streams
        }

    def span(self, place: Place, family: Family, reduce: Reduce | None = None) -> Span | Reason:
        """This call's span, or why it has none."""
        if self.config.is_off:
            return Reason.DISABLED
        self.keep_only(place.live_streams)
        config, caches, stream = self.config, self._caches, place.stream
        last = len(family.block_keys()) - 1
        if stream not in caches:
            check_fits(config, family)  # a guider may run a second model under our options
        if isinstance(config, CacheDiTConfig):
            if stream not in caches:
                caches[stream] = CacheDiT(config, self._forced)
            return Span(
                config.Fn, last - config.Bn, caches[stream], config.cache_device, reduce=reduce
            )
        polynomial = self._polynomial(config, family, place.inputs)
        if stream not in caches:
            caches[stream] = TeaCache(config, polynomial, self._steps)
        kind = polynomial.signal if polynomial else family.default_signal
        signal = partial(family.signal, kind, timestep=place.timestep)
        return Span(0, last, caches[stream], config.cache_device, signal, reduce)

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
