"""The curve of fidelity against speed, which both learning nodes show."""

import math
from collections.abc import Sequence
from typing import TypedDict

from ....cache_backends.deciding.choosing import Estimate
from ....cache_backends.deciding.rules import Adviser

MOST_POINTS, LEAST_SHOWN = 7, 12.0  # A plan that keeps fewer dB than that is of no use.


class CurvePoint(TypedDict):
    speedup: float
    evaluations: int
    psnr: float
    tenth_percentile: float


def speed_up_curve(adviser: Adviser) -> list[CurvePoint]:
    estimates = adviser.estimates if adviser.known else []
    return curve_of(estimates, adviser.settings.evaluations, adviser.target - adviser.fidelity)


def curve_of(estimates: Sequence[Estimate], count: int, shared: float = 0.0) -> list[CurvePoint]:
    """Takes the cheapest first, and gives it last. Other samplers' errors cost `shared` dB."""
    points, best = [], LEAST_SHOWN
    for each in estimates:
        if each.safe >= best + 1:
            points.append(each)
            best = each.safe
    return [
        {
            # It is rounded down, so that this very speedup gives Auto Cache these evaluations.
            "speedup": count * 100 // each.evaluations / 100,
            "evaluations": each.evaluations,
            "psnr": round(each.median - shared, 1),
            "tenth_percentile": round(each.safe - shared, 1),
        }
        for each in points[:: math.ceil(len(points) / MOST_POINTS) or 1][::-1]
    ]
