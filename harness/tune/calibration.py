"""Fits a TeaCache polynomial to a model's own uncached runs."""

from typing import Any

import numpy as np

from ...runtime.reporting.formats import CALIBRATION, NEWEST
from ..errors import HarnessError

# Self-calibration measures every step, and with no skips allowed the run is the uncached one.
MEASURING = {"model_type": "self-calibrating", "max_consecutive_skips": 0}
LEAST_POINTS, MOST_DEGREE = 6, 4
MARGIN = 0.05  # of the measured range, on each side


def fit(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Fits the polynomial to runs of one model, and returns a calibration file's content."""
    calls = (call for run in runs for step in run["steps"] for call in step["calls"])
    points = np.array([call["calibration_point"] for call in calls if call["calibration_point"]])
    distinct = len({round(x, 6) for x, _ in points})
    if distinct < LEAST_POINTS:
        raise HarnessError(
            f"The runs give {distinct} points, and a fit needs {LEAST_POINTS}. Use more steps."
        )
    x, y = points.T
    # The published degree where there are points enough; fewer would only fit their noise.
    coefficients = np.polyfit(x, y, min(MOST_DEGREE, distinct // LEAST_POINTS))
    error = np.sqrt(np.mean((np.polyval(coefficients, x) - y) ** 2)) / y.mean()
    margin = MARGIN * np.ptp(x)
    return {
        "format": CALIBRATION,
        "version": NEWEST[CALIBRATION],
        "family": runs[0]["model"]["family"],
        "model_file": runs[0]["model"]["file"],
        "signal": runs[0]["cache"]["signal"],
        "coefficients": coefficients.tolist(),
        "range": [max(0.0, float(x.min() - margin)), float(x.max() + margin)],
        "points": len(x),
        "relative_error": float(error),
    }
