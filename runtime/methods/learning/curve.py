"""The curve of fidelity against speed, which both learning nodes show."""

import math
from collections.abc import Sequence
from typing import TypedDict

from ....cache_backends.learning.choosing import Estimate

MOST_POINTS, LEAST_SHOWN = 7, 12.0  # A plan that keeps fewer dB than that is of no use.


class CurvePoint(TypedDict):
    speedup: float
    evaluations: int
    psnr: float
    tenth_percentile: float


def curve_of(estimates: Sequence[Estimate], count: int, shared: float = 0.0) -> list[CurvePoint]:
    """Returns a few points, the slowest first. Other samplers' errors cost `shared` dB."""
    points, best = [], LEAST_SHOWN
    for each in sorted(estimates, key=lambda each: (each.evaluations, -each.tenth_percentile)):
        if each.tenth_percentile >= best + 1:
            points.append(each)
            best = each.tenth_percentile
    return [
        {
            # It is rounded down, so that this very speedup gives Auto Cache these evaluations.
            "speedup": count * 100 // each.evaluations / 100,
            "evaluations": each.evaluations,
            "psnr": round(each.median - shared, 1),
            "tenth_percentile": round(each.tenth_percentile - shared, 1),
        }
        for each in points[:: math.ceil(len(points) / MOST_POINTS) or 1][::-1]
    ]
