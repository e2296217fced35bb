"""TeaCache: the span is every block, and the model decides which polynomial is used."""

from dataclasses import replace
from functools import partial

import torch

from ...cache_backends.coefficients import POLYNOMIALS, Polynomial, Signal
from ...cache_backends.teacache import AUTO, SELF_CALIBRATING, TeaCache, TeaCacheConfig
from ..blocks.memory import MemoryPlan
from ..blocks.spans import CallPosition, Span
from ..models.family import Family, ModelInputs
from ..sampling.job import SamplingJob
from ..sampling.timeline import Timeline
from .block_cache import BlockCacheMethod, BlockCacheRun, BlockCacheSpans
from .cache import CacheReport
from .diagnosis import InputNames

WHOLE_RUN = (0.0, 1.0)


class TeaCacheSpans(BlockCacheSpans):
    """Its findings' details name each polynomial that it used, with that one's signal."""

    def __init__(self, config: TeaCacheConfig) -> None:
        super().__init__(config.name, config.is_off)
        self._config = config

    def check(self, family: Family) -> None:
        calibration, model_type = self._config.calibration, self._config.model_type
        if calibration is not None:
            if calibration.family != family.name:
                raise ValueError(
                    f"The calibration is for {calibration.family}, not for {family.name}."
                )
        elif model_type not in (AUTO, SELF_CALIBRATING):
            polynomial = POLYNOMIALS.get(model_type)
            if polynomial is None or polynomial.family != family.name:
                raise ValueError(
                    f"model_type {model_type!r} is not for this model, which is a "
                    f"{family.name}. Set model_type to 'auto'."
                )

    def set_schedule(self, job: SamplingJob) -> None:
        self._steps = job.schedule.steps

    def new_span(self, position: CallPosition, family: Family) -> Span:
        name, polynomial = self._polynomial(family, position.inputs)
        kind = polynomial.signal if polynomial else family.default_signal
        self.findings.details[name] = kind.value
        config = self._with_published_window(polynomial)
        new_cache = partial(TeaCache, config, polynomial, self._steps)
        cache_for = self.cache_finder(position.stream, new_cache)
        signal = partial(family.signal, kind, timestep=position.timestep)
        return Span(0, len(family.blocks) - 1, cache_for, config.cache_device, signal)

    def _polynomial(self, family: Family, inputs: ModelInputs) -> tuple[str, Polynomial | None]:
        config, note = self._config, self.findings.note
        if config.calibration is not None:
            return "your calibration", config.calibration
        if config.model_type == AUTO:
            name = family.published_polynomial(inputs) or SELF_CALIBRATING
            if name == SELF_CALIBRATING:
                note("No polynomial is known for this model, so none was borrowed.")
        else:
            name = family.corrected_polynomial(config.model_type, inputs)
            if name != config.model_type:
                note(f"These inputs need {name}, which replaced {config.model_type}.")
        polynomial = POLYNOMIALS.get(name)
        suggested = polynomial.suggested_threshold if polynomial else None
        if suggested and config.rel_l1_thresh > 1.5 * suggested:
            note(f"The threshold suggested for {name} is only {suggested}.")
        elif suggested and config.rel_l1_thresh < 0.5 * suggested:
            note(f"The threshold suggested for {name} is as much as {suggested}.")
        return name, polynomial

    def _with_published_window(self, polynomial: Polynomial | None) -> TeaCacheConfig:
        """Where we chose the polynomial, and the user chose no window."""
        config = self._config
        if polynomial is None or polynomial.window == WHOLE_RUN:
            return config
        is_named = polynomial is POLYNOMIALS.get(config.model_type)
        if is_named or (config.start_percent, config.end_percent) != WHOLE_RUN:
            return config
        start, end = polynomial.window
        self.findings.note(f"It skipped only from {start:g} to {end:g}, the published window.")
        return replace(config, start_percent=start, end_percent=end)


class TeaCacheRun(BlockCacheRun):
    @property
    def _signals(self) -> dict[str, str]:
        """By the polynomial's name."""
        return self.spans.findings.details if self.spans else {}

    def title(self) -> str:
        return (
            f"{super().title()} ({', '.join(self._signals)})" if self._signals else super().title()
        )

    def report(self, timeline: Timeline, latent: torch.Tensor) -> CacheReport:
        report = super().report(timeline, latent)
        report["polynomial"] = ", ".join(self._signals) or None
        report["signal"] = next(iter(self._signals.values()), None)
        return report


class TeaCacheMethod(BlockCacheMethod[TeaCacheConfig]):
    input_names = InputNames("rel_l1_thresh", "max_consecutive_skips")

    def spans(self, cache_device: str) -> TeaCacheSpans:
        return TeaCacheSpans(replace(self.config, cache_device=cache_device))

    def tensors_held(self, family: Family) -> int:
        signal_is_large = family.default_signal in (Signal.MODULATED_INPUT, Signal.BLOCK_INPUT)
        return 2 if signal_is_large else 1

    def start(self, job: SamplingJob, memory: MemoryPlan | None) -> TeaCacheRun:
        return TeaCacheRun(self, job, memory)
