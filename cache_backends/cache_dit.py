"""DBCache, decided and forecast by the cache-dit library (github.com/vipshop/cache-dit).

The first Fn and last Bn blocks always run. The probe p is what the first Fn add to the tokens,
(batch, tokens, width), and p' is the last computed step's. While |p - p'|_1 / |p'|_1 < rdt, the
blocks between are skipped and their last residual is added. A calibrator forecasts that residual
instead, as TaylorSeer (Liu et al., arXiv:2503.06923) does with a Taylor series over the steps.

`cache_dit.enable_cache` replaces a model's block list, which fails on ComfyUI's FLUX and loses
Wan's between-block patches. So each stream drives the library's context manager itself.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar

import torch

from .decision import Decision, Reason, Reduce, Tokens, check_window, l1_sums, storage_device

CALIBRATORS = ("none", "taylorseer", "dmd", "foca")
SCM_PRESETS = ("none", "slow", "medium", "fast", "ultra")
SCM_POLICIES = ("dynamic", "static")


@dataclass(frozen=True)
class CacheDiTConfig:
    name: ClassVar[str] = "Cache-DiT"

    Fn: int = 1
    Bn: int = 0
    warmup: int = 4
    rdt: float = 0.24
    max_continuous_cached_steps: int = 3
    calibrator: str = "none"
    taylorseer_order: int = 1
    max_cached_steps: int = -1
    scm_preset: str = "none"
    scm_policy: str = "dynamic"
    cache_device: str = "auto"
    start_percent: float = 0.0
    end_percent: float = 1.0

    def __post_init__(self) -> None:
        check_window(self.start_percent, self.end_percent)
        for field, least in (("Fn", 1), ("Bn", 0), ("warmup", 0), ("rdt", 0)):
            if not getattr(self, field) >= least:
                raise ValueError(f"{field} must be {least} or more, not {getattr(self, field)}.")
        choices = {"calibrator": CALIBRATORS, "scm_preset": SCM_PRESETS, "scm_policy": SCM_POLICIES}
        for field, allowed in choices.items():
            if getattr(self, field) not in allowed:
                raise ValueError(f"{field} must be one of {allowed}, not {getattr(self, field)!r}.")
        if self.scm_policy == "static" and self.scm_preset == "none":
            raise ValueError("scm_policy 'static' follows a preset: choose an scm_preset.")

    @property
    def is_off(self) -> bool:
        return self.rdt == 0 and self.scm_policy != "static"


@cache
def library() -> ModuleType:
    """Imports cache-dit on first use, because that takes seconds."""
    return import_module("cache_dit.caching")


def forced_steps(
    config: CacheDiTConfig, sigmas: list[float], percent_to_sigma: Callable[[float], float]
) -> list[Reason | None]:
    """Returns for each sampler step why it must compute, or None if it may be skipped."""
    masked = Reason.WARMUP if config.scm_preset == "none" else Reason.SCHEDULED_COMPUTE
    # A custom schedule may start above the model's own highest sigma.
    highest = percent_to_sigma(config.start_percent) if config.start_percent else math.inf
    lowest = percent_to_sigma(config.end_percent)
    return [
        masked if computes else None if lowest <= sigma <= highest else Reason.OUTSIDE_WINDOW
        for computes, sigma in zip(_mask(config, len(sigmas) - 1), sigmas, strict=False)
    ]


def _mask(config: CacheDiTConfig, steps: int) -> list[bool]:
    """Returns which steps must compute. As in cache-dit, a preset replaces the warm-up."""
    if config.scm_preset == "none":
        return [step < config.warmup for step in range(steps)]
    if steps < 8 and steps not in (4, 6):
        raise ValueError(
            f"cache-dit's SCM presets need 4, 6, or at least 8 steps, and this sampler runs "
            f"{steps}. Set scm_preset to 'none', or change the steps."
        )
    mask = library().steps_mask(total_steps=steps, mask_policy=config.scm_preset)
    return [bool(entry) for entry in mask]


def calibrator_config(config: CacheDiTConfig) -> Any:
    if config.calibrator == "taylorseer":
        return library().TaylorSeerCalibratorConfig(taylorseer_order=config.taylorseer_order)
    if config.calibrator == "dmd":
        return library().DMDCalibratorConfig()
    return library().FoCaCalibratorConfig() if config.calibrator == "foca" else None


class CacheDiT:
    def __init__(self, config: CacheDiTConfig, forced: list[Reason | None]) -> None:
        self._config = config
        self._forced = forced
        self._probe: torch.Tensor | None = None
        self._has_text = False
        # The library counts calls, not sampler steps, so its mask grows by one entry a call.
        self._mask: list[int] = []
        settings = library().DBCacheConfig(
            Fn_compute_blocks=config.Fn,
            Bn_compute_blocks=config.Bn,
            residual_diff_threshold=config.rdt,
            max_warmup_steps=0,
            max_cached_steps=config.max_cached_steps,
            max_continuous_cached_steps=config.max_continuous_cached_steps,
            enable_separate_cfg=False,  # that assumes alternating calls; we keep streams apart
            steps_computation_mask=self._mask,
            steps_computation_policy=config.scm_policy,
        )
        self._manager = library().CachedContextManager()
        self._manager.new_context(
            name="stream", cache_config=settings, calibrator_config=calibrator_config(config)
        )
        self._manager.set_context("stream")

    def decide(self, probe: torch.Tensor, step: int, reduce: Reduce | None = None) -> Decision:
        manager = self._manager
        forced = self._forced[step] or (Reason.NO_HISTORY if self._probe is None else None)
        self._mask.append(int(forced is not None))
        manager.mark_step_begin()
        reuse = self._ask_library(probe, None if forced else self._probe, reduce)
        if reuse:
            manager.add_cached_step()
        else:
            self._probe = self._stored(probe)
            # Dropped now, the old residual makes room for the new one.
            manager.get_context().clear_buffers()
        distance = manager.get_current_step_residual_diff()
        reason = forced or self._reason(reuse, measured=distance is not None)
        # The library marks "not measured" with negative distances.
        real = distance is not None and 0 <= distance < math.inf
        return Decision(reason, distance if real else None, self._config.rdt)

    def _ask_library(
        self, probe: torch.Tensor, last: torch.Tensor | None, reduce: Reduce | None
    ) -> bool:
        if last is not None:
            last = last.to(probe.device)
            if reduce is not None:
                # The library would average over all ranks, which is wrong for uneven shards and
                # for CFG parallel. It gets two numbers as far apart as the whole sequences are.
                change, last = reduce(l1_sums(probe, last))
                probe = last + change
            self._manager.set_Fn_buffer(last)
        reuse = self._manager.can_cache(probe)
        self._manager.remove_buffer("Fn_buffer")
        return bool(reuse)

    @staticmethod
    def _reason(reuse: bool, measured: bool) -> Reason:
        if reuse:
            return Reason.BELOW_THRESHOLD if measured else Reason.SCHEDULED_REUSE
        return Reason.ABOVE_THRESHOLD if measured else Reason.SKIP_LIMIT

    def _stored(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(storage_device(self._config.cache_device, tensor))

    def remember(self, residual: Tokens) -> None:
        self._manager.set_Bn_buffer(self._stored(residual.image))
        if residual.text is not None:
            self._has_text = True
            self._manager.set_Bn_encoder_buffer(self._stored(residual.text))
        if self._config.calibrator == "taylorseer":
            # The library keeps the previous derivatives, and never reads them again.
            for calibrator in self._manager.get_calibrator():
                for series in calibrator.states.values():
                    series.state["dY_prev"] = [None] * series.order

    def recall(self) -> Tokens:
        text = self._manager.get_Bn_encoder_buffer() if self._has_text else None
        return Tokens(self._manager.get_Bn_buffer(), text)
