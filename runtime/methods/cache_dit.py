"""Cache-DiT: the span lies between the first Fn and the last Bn blocks."""

from dataclasses import replace
from functools import partial

import comfy.model_management
from comfy.model_patcher import ModelPatcher

from ...cache_backends.cache_dit import CacheDiT, CacheDiTConfig, forced_steps
from ..blocks.remote import remote_of
from ..blocks.spans import CallPosition, Span
from ..libraries import CACHE_DIT
from ..models.family import Family
from ..sampling.job import SamplingJob
from .block_cache import BlockCacheMethod, BlockCacheSpans
from .diagnosis import InputNames


class CacheDiTSpans(BlockCacheSpans):
    def __init__(self, config: CacheDiTConfig) -> None:
        super().__init__(config.name, config.is_off)
        self._config = config

    def check(self, family: Family) -> None:
        config, depth = self._config, len(family.blocks)
        if config.Fn + config.Bn >= depth:
            raise ValueError(
                f"Fn ({config.Fn}) + Bn ({config.Bn}) leaves none of this model's {depth} blocks "
                f"to skip. Keep their sum under {depth}."
            )
        CACHE_DIT.load("Apply Cache-DiT")

    def set_schedule(self, job: SamplingJob) -> None:
        sampling = job.model_sampling
        self._forced = forced_steps(self._config, job.schedule.sigmas, sampling.percent_to_sigma)

    def new_span(self, position: CallPosition, family: Family) -> Span:
        config = self._config
        cache_for = self.cache_finder(position.stream, partial(CacheDiT, config, self._forced))
        return Span(config.Fn, len(family.blocks) - 1 - config.Bn, cache_for, config.cache_device)


class CacheDiTMethod(BlockCacheMethod[CacheDiTConfig]):
    input_names = InputNames("rdt", "max_cached_steps or max_continuous_cached_steps", "warmup")

    def spans(self, cache_device: str) -> CacheDiTSpans:
        return CacheDiTSpans(replace(self.config, cache_device=cache_device))

    def tensors_held(self, family: Family) -> int:
        to_forecast = {"taylorseer": self.config.taylorseer_order, "foca": 3, "dmd": 9}
        return 2 + to_forecast.get(self.config.calibrator, 0)

    def check(self, patcher: ModelPatcher) -> None:
        super().check(patcher)
        if self.config.calibrator != "dmd":
            return
        remedy = "Use taylorseer or foca"
        if remote := remote_of(patcher.model):
            remote.refuse("the dmd calibrator, which would fit each shard apart", remedy)
        # Older versions of ComfyUI do not tell.
        has_float64 = getattr(comfy.model_management, "supports_fp64", lambda d: d.type != "mps")
        if not has_float64(patcher.load_device):
            raise ValueError(
                f"The dmd calibrator computes in float64, which this device lacks. {remedy}."
            )
