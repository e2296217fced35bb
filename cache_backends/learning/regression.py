"""Predicts how a trial would turn out, from earlier ones, by a Student-t process.

A trial's result y, such as its dB, is

    y = w . features + the sum of independent effects.

The features say how results go with the budget on most models. Each effect is shared by some
trials: by all on one model, by those of alike jobs, of one prompt, of one picture. So seeds of one
prompt say little of the next prompt, and a job borrows from its neighbours. With K the covariance
that the effects give to n known results, r their residuals, and k their covariance with a new one,

    median = w . features + k' K^-1 r
    scale^2 = (variance - k' K^-1 k) * (freedom + r' K^-1 r) / (freedom + n),

and y follows Student's t with freedom + n degrees (Shah, Wilson and Ghahramani, arXiv:1402.4306).
The last factor widens every margin on a model whose results scatter more than most.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress
from pathlib import Path
from typing import TypeVar

import numpy as np

from .records import SKETCH_TOLERANCE, Job, Picture, Score, Trial

OfAJob = TypeVar("OfAJob", Score, Picture)

PRIORS_FILE = Path(__file__).with_name("priors.json")
WIDER, ODDS = 2.5, 3  # It widens two effects so much, if the results are so much likelier then.


@dataclass(frozen=True)
class Prior:
    weights: dict[str, float]  # It has w for each feature.
    spreads: dict[str, float]  # It has the standard deviation of each effect.
    reaches: dict[str, float]  # Jobs that are this far apart share 1 / e of the job's effects.
    freedom: float


@cache
def priors() -> dict[str, Prior]:
    """harness/benchmarks/trials/priors.py fits these."""
    return {name: Prior(**each) for name, each in json.loads(PRIORS_FILE.read_bytes()).items()}


def _column(items: Sequence[object], name: str) -> np.ndarray:
    return np.array([getattr(each, name) for each in items])


def _same(items: Sequence[object], name: str) -> np.ndarray:
    return (values := _column(items, name))[:, None] == values


def distances(jobs: Sequence[Job], others: Sequence[Job]) -> dict[str, np.ndarray]:
    """Returns the squared distance of each job from each of the others, along each axis."""
    found: dict[str, np.ndarray] = {}
    for name in ("start", "middle", "end", "evaluations", "cfg", "sampler", "adds_noise"):
        a, b = _column(jobs, name)[:, None], _column(others, name)
        if name in ("sampler", "adds_noise"):
            found[name] = 1.0 * (a != b)
        else:
            found[name] = (np.log(a / b) if name in ("evaluations", "cfg") else a - b) ** 2
    return found


def likeness(prior: Prior, squares: dict[str, np.ndarray]) -> np.ndarray:
    return np.exp(-sum(squares[name] / reach**2 for name, reach in prior.reaches.items()))


class Design:
    """The features of some trials, and which effects each pair of them shares."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        jobs = [each.job for each in trials]
        budget, count = _column(trials, "evaluations"), _column(jobs, "evaluations")
        kinds = np.where(_column(jobs, "adds_noise"), "holding", _column(trials, "kind"))
        x = np.log(budget / 6)
        of_job = {
            "span": np.log((_column(jobs, "start") - _column(jobs, "end")).clip(min=0.05)),
            "start": _column(jobs, "start") - 1,
            "cfg": np.log(_column(jobs, "cfg")),
        }
        self.features = {
            **of_job,
            **{f"{name} budget": values * x for name, values in of_job.items()},
            "budget squared": np.minimum(x, 1.5) ** 2,
            "skipped": np.log(1 - budget / count),
            "young profile": (kinds == "profile") / _column(trials, "learned_from").clip(min=1),
        }
        # Near the half run's own budget, its errors hide those of its own kind and add to others'.
        near_half = _column(trials, "against_half") * np.minimum(2 * budget / count, 1) ** 4
        for kind in ("profile", "default", "shorter", "holding"):
            terms = {kind: 1.0, f"{kind} budget": x, f"{kind} share": np.log(3 * budget / count)}
            terms[f"{kind} near half"] = near_half
            self.features |= {name: (kinds == kind) * term for name, term in terms.items()}
        prompts, size = _column(trials, "prompt"), _column(jobs, "size")
        apart = np.linalg.norm(prompts[:, None] - prompts, axis=-1)
        lengths = np.linalg.norm(prompts, axis=-1)
        same_kind, slope = kinds[:, None] == kinds, np.outer(x, x)
        scale = np.outer(1 + x / 2, 1 + x / 2)  # Where pictures score less, a budget buys less too.
        self.distances = distances(jobs, jobs)
        self._of_model = {
            "model": np.ones_like(slope),
            "model scale": scale,
            "kind": same_kind,
            "kind slope": same_kind * slope,
            "extras": _same(jobs, "extras") * np.exp(-(np.subtract.outer(size, size) ** 2)),
            "prompt": apart <= SKETCH_TOLERANCE * np.minimum.outer(lengths, lengths),
            "picture": _same(trials, "picture"),
            "trial": np.eye(len(trials)),
            # At a high cfg, a small error turns some pictures into quite other ones.
            "guided trial": np.diag(of_job["cfg"]),
        }
        self._of_job = {
            "job": scale,
            "job slope": slope,
            "job kind": same_kind,
            "job curve": same_kind * np.exp(-4 * np.subtract.outer(x, x) ** 2),
        }
        self.effects = [*self._of_model, *self._of_job]

    def mean(self, prior: Prior) -> np.ndarray:
        return np.sum([prior.weights[name] * each for name, each in self.features.items()], 0)

    def covariance(self, prior: Prior) -> np.ndarray:
        of_model, of_job = (
            sum(prior.spreads[name] ** 2 * shared for name, shared in effects.items())
            for effects in (self._of_model, self._of_job)
        )
        return of_model + of_job * likeness(prior, self.distances)


@dataclass(frozen=True)
class Prediction:
    median: np.ndarray
    scale: np.ndarray
    freedom: float

    def quantile(self, share: float) -> np.ndarray:
        from scipy.special import stdtrit

        return self.median + self.scale * stdtrit(self.freedom, share)


class Regression:
    def __init__(self, prior: Prior) -> None:
        self._prior = prior
        self.fit([], [])

    def fit(self, trials: Sequence[Trial], results: Sequence[float]) -> "Regression":
        self._trials, self._results = trials, np.array(results)
        return self

    def predict(self, trials: Sequence[Trial]) -> Prediction:
        design, prior, n = Design([*self._trials, *trials]), self._prior, len(self._trials)
        mean = design.mean(prior)
        residuals = self._results - mean[:n]

        def cost(covariance: np.ndarray) -> float:
            """Returns twice the negative log likelihood of the known results."""
            square = residuals @ np.linalg.solve(known := covariance[:n, :n], residuals)
            return np.linalg.slogdet(known)[1] + (prior.freedom + n) * np.log(
                prior.freedom + square
            )

        # A prompt, or a mask or LoRA, may matter far more than most. The results tell if one does.
        wider = {name: WIDER * prior.spreads[name] for name in ("prompt", "extras")}
        usual, wide = map(design.covariance, (prior, replace(prior, spreads=prior.spreads | wider)))
        covariance = wide if cost(wide) + 2 * np.log(ODDS) < cost(usual) else usual
        cross = covariance[:n, n:]
        solved = np.linalg.solve(covariance[:n, :n], np.column_stack([residuals, cross]))
        variance = covariance.diagonal()[n:] - (cross * solved[:, 1:]).sum(0)
        variance *= (prior.freedom + residuals @ solved[:, 0]) / (prior.freedom + n)
        median = mean[n:] + solved[:, 0] @ cross
        return Prediction(median, np.sqrt(variance.clip(min=1e-12)), prior.freedom + n)


def near(job: Job, records: Sequence[OfAJob]) -> list[OfAJob]:
    """Returns the records whose jobs share at least half of this job's own effects."""
    own = [each for each in records if each.job.model == job.model]
    squares = distances([job], [each.job for each in own]) if own else None
    return list(compress(own, likeness(priors()["decibels"], squares)[0] >= 0.5)) if squares else []
