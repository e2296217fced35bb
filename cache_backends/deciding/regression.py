"""Predicts how a fast run would turn out, from earlier ones, by a Student-t process.

A run's result y, such as its dB, is

    y = w . features + the sum of independent effects.

The features say how results go with the budget on most models. Each effect is shared by some runs:
by all on one model, by those of near settings, by those of one picture. With K the covariance that
the effects give to n known results, r their residuals, and k their covariance with a new one,

    median = w . features + k' K^-1 r
    scale^2 = (variance - k' K^-1 k) * (freedom + r' K^-1 r) / (freedom + n),

and y follows Student's t with freedom + n degrees (Shah, Wilson and Ghahramani, arXiv:1402.4306).
The last factor widens every margin on a model whose results scatter more than most.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from .records import FastRun, Settings

PRIORS_FILE = Path(__file__).with_name("priors.json")


@dataclass(frozen=True)
class Prior:
    weights: dict[str, float]  # It has w for each feature.
    spreads: dict[str, float]  # It has the standard deviation of each effect.
    reaches: dict[str, float]  # Settings that are this far apart share 1 / e of their effects.
    freedom: float


@cache
def priors() -> dict[str, Prior]:
    """harness/benchmarks/trials/priors.py fits these."""
    return {name: Prior(**each) for name, each in json.loads(PRIORS_FILE.read_bytes()).items()}


def _column(items: Sequence[object], name: str) -> np.ndarray:
    return np.array([getattr(each, name) for each in items])


def distances(settings: Sequence[Settings]) -> dict[str, np.ndarray]:
    """Returns the squared distance of each pair, along each axis."""
    names = ("start", "middle", "end", "size", "adds_noise")
    axes = {name: _column(settings, name).astype(float) for name in names}
    axes |= {name: np.log(_column(settings, name)) for name in ("evaluations", "cfg")}
    squares = {name: np.subtract.outer(values, values) ** 2 for name, values in axes.items()}
    samplers = _column(settings, "sampler")
    return squares | {"sampler": samplers[:, None] != samplers}


def likeness(prior: Prior, squares: dict[str, np.ndarray]) -> np.ndarray:
    return np.exp(-sum(squares[name] / reach**2 for name, reach in prior.reaches.items()))


class Design:
    """The features of some runs, and which effects each pair of them shares."""

    def __init__(self, runs: Sequence[FastRun]) -> None:
        settings = [each.settings for each in runs]
        budget, count = _column(runs, "evaluations"), _column(settings, "evaluations")
        kinds = np.where(_column(settings, "adds_noise"), "holding", _column(runs, "kind"))
        x = np.log(budget / 6)
        span = np.log((_column(settings, "start") - _column(settings, "end")).clip(min=0.05))
        cfg = np.log(_column(settings, "cfg"))
        self.features = {
            "span": span,
            "span budget": span * x,
            "cfg": cfg,
            "cfg budget": cfg * x,
            "budget squared": np.minimum(x, 1.5) ** 2,
            "skipped": np.log(1 - budget / count),
        }
        for kind in ("profile", "default", "holding"):
            terms = {kind: 1.0, f"{kind} budget": x, f"{kind} share": np.log(3 * budget / count)}
            self.features |= {name: (kinds == kind) * term for name, term in terms.items()}
        same_kind = kinds[:, None] == kinds
        scale = np.outer(1 + x / 2, 1 + x / 2)  # Where pictures score less, a budget buys less too.
        pictures = np.unique(_column(runs, "picture"), return_inverse=True)[1]
        self.distances = distances(settings)
        self.of_model = {
            "model": scale,
            "picture": pictures[:, None] == pictures,
            "run": np.eye(len(runs)),
        }
        self.of_settings = {
            "settings": scale,
            "settings curve": same_kind * np.exp(-4 * np.subtract.outer(x, x) ** 2),
        }

    def add_forecasts(self, leads: np.ndarray) -> None:
        """`leads` says by how many dB each run's forecasts were better than on most models."""
        self.features["forecasts"] = leads

    def mean(self, prior: Prior) -> np.ndarray:
        return np.sum([weight * self.features[name] for name, weight in prior.weights.items()], 0)

    def covariance(self, prior: Prior) -> np.ndarray:
        of_model, of_settings = (
            sum(prior.spreads[name] ** 2 * shared for name, shared in effects.items())
            for effects in (self.of_model, self.of_settings)
        )
        return of_model + of_settings * likeness(prior, self.distances)


@dataclass(frozen=True)
class Prediction:
    median: np.ndarray
    scale: np.ndarray
    freedom: float

    def quantile(self, share: float) -> np.ndarray:
        from scipy.special import stdtrit

        return self.median + self.scale * stdtrit(self.freedom, share)


def predicted(prior: Prior, design: Design, results: np.ndarray) -> Prediction:
    """Predicts every run of the design from those whose `results` are not NaN."""
    known, mean, covariance = ~np.isnan(results), design.mean(prior), design.covariance(prior)
    residuals, cross, n = (results - mean)[known], covariance[known], int(known.sum())
    solved = np.linalg.solve(cross[:, known], np.column_stack([residuals, cross]))
    variance = covariance.diagonal() - (cross * solved[:, 1:]).sum(0)
    variance *= (prior.freedom + residuals @ solved[:, 0]) / (prior.freedom + n)
    scale = np.sqrt(variance.clip(min=1e-12))
    return Prediction(mean + solved[:, 0] @ cross, scale, prior.freedom + n)
