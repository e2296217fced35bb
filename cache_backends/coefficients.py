"""TeaCache's published polynomials.

From github.com/ali-vilab/TeaCache at 7c10efc; the polynomials of Kontext, Lumina2 and HiDream dev
and fast, and the suggested thresholds and windows, are from github.com/welltop-cn/ComfyUI-TeaCache
at 91dff8e, whose names these keep.
"""

from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

import numpy as np


class Signal(str, Enum):
    """The tensor whose change from step to step a polynomial was fitted on."""

    MODULATED_INPUT = "modulated_input"
    BLOCK_INPUT = "block_input"
    TIME_EMBEDDING = "time_embedding"
    TIME_PROJECTION = "time_projection"


@dataclass(frozen=True)
class Polynomial:
    family: str
    signal: Signal
    coefficients: tuple[float, ...]  # highest degree first
    suggested_threshold: float | None
    warmup: int = 1
    computes_last_step: bool = True
    fitted_on: tuple[float, float] | None = None  # its range of inputs, unknown if published
    window: tuple[float, float] = (0.0, 1.0)  # the start and end percent published with it

    @cached_property
    def limit(self) -> float:
        """The input at the fit's last peak, past which it would rate a larger change as smaller."""
        if self.coefficients[0] >= 0:
            return float("inf")
        turns = np.roots(np.polyder(self.coefficients))
        return float(max((turn.real for turn in turns if abs(turn.imag) < 1e-9), default=0.0))

    def estimate(self, change: float) -> float | None:
        """Estimates the output's relative change from the signal's, or gives None out of range."""
        value = float(np.polyval(self.coefficients, change))
        lowest, highest = self.fitted_on or (0.0, self.limit)
        return value if value >= 0 and lowest <= change <= highest else None


def _flux(threshold: float, *coefficients: float) -> Polynomial:
    return Polynomial("FLUX.1", Signal.MODULATED_INPUT, coefficients, threshold)


def _wan(threshold: float, *coefficients: float) -> Polynomial:
    return Polynomial("Wan", Signal.TIME_EMBEDDING, coefficients, threshold)


def _wan_retention(threshold: float, *coefficients: float) -> Polynomial:
    return Polynomial(
        "Wan", Signal.TIME_PROJECTION, coefficients, threshold, warmup=5, computes_last_step=False
    )


POLYNOMIALS = {
    "flux": _flux(0.4, 498.651651, -283.781631, 55.8554382, -3.82021401, 0.264230861),
    "flux-kontext": replace(
        _flux(0.22, -1046.55119, 312.563399, -16.9500694, 0.410995971, 0.0374537863),
        window=(0.2, 0.9),
    ),
    "wan2.1_t2v_1.3B": _wan(0.08, 2396.76752, -1311.10545, 201.331979, -8.29855975, 0.137887774),
    "wan2.1_t2v_14B": _wan(
        0.2, -5784.54975374, 5449.50911966, -1811.16591783, 256.27178429, -13.02252404
    ),
    "wan2.1_i2v_480p_14B": _wan(0.26, -302.33167, 223.948934, -52.546397, 5.8734844, -0.201973289),
    "wan2.1_i2v_720p_14B": _wan(
        0.25, -114.36346466, 65.26524496, -18.82220707, 4.91518089, -0.23412683
    ),
    "wan2.1_t2v_1.3B_ret_mode": _wan_retention(
        0.15, -52186.2437, 9230.41404, -528.275948, 13.6987616, -0.0499875664
    ),
    "wan2.1_t2v_14B_ret_mode": _wan_retention(
        0.2, -303318.725, 49053.7029, -2655.30556, 58.7365115, -0.315583525
    ),
    "wan2.1_i2v_480p_14B_ret_mode": _wan_retention(
        0.3, 257151.496, -35422.9917, 1402.86849, -13.5890334, 0.132517977
    ),
    "wan2.1_i2v_720p_14B_ret_mode": _wan_retention(
        0.3, 8107.0546, 2133.93892, -372.934672, 16.6203073, -0.0417769401
    ),
    "hunyuan_video": Polynomial(
        "HunyuanVideo",
        Signal.MODULATED_INPUT,
        (733.226126, -401.131952, 67.5869174, -3.149878, 0.0961237896),
        0.15,
    ),
    "ltxv": Polynomial(
        "LTX-Video",
        Signal.MODULATED_INPUT,
        (21.4700694, -12.8016453, 2.31279151, 0.792487521, 0.00969274326),
        0.06,
    ),
    "lumina_2": Polynomial(
        "Lumina2",
        Signal.TIME_EMBEDDING,
        (-874.643948, 466.059906, -75.1559762, 5.32836175, -0.0327258296),
        0.38,
        window=(0.2, 1.0),
    ),
    "hidream_i1_full": Polynomial(
        "HiDream",
        Signal.TIME_EMBEDDING,
        (-31360.5009, -712.425503, 49.1363285, 8.2651549, 0.108053901),
        0.35,
        warmup=5,
        window=(0.1, 1.0),
    ),
    "hidream_i1_dev": Polynomial(
        "HiDream",
        Signal.BLOCK_INPUT,
        (1.39997273, -4.30130469, 5.01534416, -2.20504164, 0.93942874),
        1.0,
    ),
    "hidream_i1_fast": Polynomial(
        "HiDream",
        Signal.BLOCK_INPUT,
        (2.26509623, -6.88864563, 7.61123826, -3.10849353, 0.99927602),
        1.5,
        window=(0.0, 0.9),
    ),
}
