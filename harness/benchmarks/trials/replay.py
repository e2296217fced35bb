"""Replays Speed Up's rules on the trial tables, with no sampler, for hundreds of days a minute.

A day draws its pictures from a table's few, and a run's dB are interpolated between the recorded
budgets. So it tells rules apart, and the benchmark that samples gives the figures.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean, geometric_mean

from ....cache_backends.deciding.learned import Learned
from ....cache_backends.deciding.records import Recipe
from ....cache_backends.deciding.regression import priors
from ....cache_backends.deciding.rules import Adviser, Rules
from ...console import markdown_table
from . import tables
from .tables import Recorded, Table

FIDELITIES = {"sensitive": 25.0, "own": 30.0}
QUEUES, LEAST_MET, LEAST_IN_WORST_TENTH = 40, 0.9, 0.75
MIXED = (
    *(("usual", 8), ("smaller", 4), ("lora", 6), ("uni_pc", 2), ("res_multistep", 2)),
    *(("ancestral", 1), ("img2img", 4), ("mask", 4), ("hires", 3), ("8 steps", 6), ("usual", 2)),
)
WITHOUT = {
    "The half run": Rules(half_db=0),
    "The first two checks": Rules(first_scores=1),
    "Checks while in doubt": Rules(hope_if_plain=0, hope_if_fast=0),
    "Later half runs": Rules(slow_share=1),
    "Rare checks": Rules(rare_share=0),
    "The guard on detail": Rules(least_detail=0),
}


def _usual(table: Table) -> list[Recorded]:
    return table.get("usual") or table["8 steps"]


def _easiest_first(table: Table) -> list[Recorded]:
    return sorted(_usual(table), key=lambda p: -fmean(float(row[p.decoder]) for row in p.rows))


def _unlucky_start(table: Table, draw: random.Random) -> list[Recorded]:
    return draw.choices(_easiest_first(table)[-4:], k=3) + draw.choices(_usual(table), k=QUEUES - 3)


def _easy_then_hard(table: Table, draw: random.Random) -> list[Recorded]:
    ranked = _easiest_first(table)
    halves = ranked[: len(ranked) // 2], ranked[len(ranked) // 2 :]
    return [picture for half in halves for picture in draw.choices(half, k=QUEUES // 2)]


DAYS: dict[str, Callable[[Table, random.Random], list[Recorded]]] = {
    "Steady": lambda table, draw: draw.choices(_usual(table), k=QUEUES),
    "Any one work": lambda table, draw: draw.choices(table[draw.choice(list(table))], k=QUEUES),
    "Mixed": lambda table, draw: [
        each for work, n in MIXED if work in table for each in draw.choices(table[work], k=n)
    ],
    "Plot": lambda table, draw: draw.choices(table["8 steps"] + table.get("8 lora", []), k=12),
    "Unlucky start": _unlucky_start,
    "Easy, then hard": _easy_then_hard,
}


@dataclass(frozen=True)
class Day:
    model: str
    kind: str
    plain: list[float]  # Each picture's plain run takes this work.
    spent: list[float]
    met: float  # This share of the pictures met the fidelity.
    sharp: float  # This share kept their detail.

    @property
    def less_work(self) -> float:
        return sum(self.plain) / sum(self.spent)


def replayed(
    pictures: Sequence[Recorded], fidelity: float, rules: Rules
) -> tuple[list[float], list[float], float, float]:
    """Starts from an empty store, and does what `SpeedUpRun` does with each piece of advice."""
    known, plain, spent, met, sharp = Learned(), [], [], [], []
    for number, picture in enumerate(pictures):
        settings, name = picture.settings, str(number)
        adviser = Adviser(settings, fidelity, fidelity, known.scores, known.recent, known.account)
        adviser = replace(adviser, rules=rules)
        advice, scores, runs = adviser.advice(), [], []
        best, usual = advice.first, float(adviser.choice.evaluations)
        cost = _evaluations(picture, best)
        if advice.trial:
            cost += _evaluations(picture, advice.trial) - 1
            score = picture.score("default", advice.trial.evaluations, name, best.kind != "plain")
            # A trial whose forecasts fail is cut short.
            cost, scores = min(cost, advice.most), [score] if cost <= advice.most else []
        elif best.kind != "plain":
            own, usual = picture.score("default", best.evaluations, name), cost
            is_under = (adviser.likely_decibels(own.unscored()) or fidelity) < fidelity
            is_under |= cost > best.evaluations + 0.5  # Its forecasts failed.
            if is_under and cost + settings.evaluations <= adviser.affordable(cost):
                best, cost, scores = adviser.plain, cost + settings.evaluations, [own]
            else:
                runs = [own.unscored()]
        known = known.with_runs(scores, runs)
        known = known.with_work(settings, usual, cost + (rules.decodes if cost != usual else 0))
        plain.append(settings.evaluations * 2**settings.size)
        spent.append(cost * 2**settings.size)
        decibels = picture.value(picture.decoder, "default", best.evaluations) or 0
        detail = picture.value(f"{picture.decoder}_detail", "default", best.evaluations) or 1
        met.append(best.kind == "plain" or decibels >= fidelity)
        sharp.append(best.kind == "plain" or detail >= Rules.least_detail)
    return plain, spent, fmean(met), fmean(sharp)


def _evaluations(picture: Recorded, recipe: Recipe) -> float:
    more = 0 if recipe.kind == "plain" else picture.value("spent", "default", recipe.evaluations)
    return recipe.evaluations + (more or 0)


def days(models: Sequence[str], count: int, seed: int, rules: Rules) -> list[Day]:
    """Replays `count` days of each kind, for each model and decoder."""
    found = []
    for model, (decoder, fidelity), kind in product(models, FIDELITIES.items(), DAYS):
        table, draw = tables.read(model, decoder), random.Random(f"{model} {kind} {seed}")
        for _ in range(count):
            found.append(Day(model, kind, *replayed(DAYS[kind](table, draw), fidelity, rules)))
    return found


def figures(own: Sequence[Day]) -> tuple[float, float, float]:
    """Returns the less work, and the share that met the fidelity in all and in the worst tenth."""
    shares = sorted(day.met for day in own)
    worst = shares[: max(1, len(shares) // 10)]
    return geometric_mean(day.less_work for day in own), fmean(shares), fmean(worst)


@contextmanager
def _without_effect(name: str) -> Iterator[None]:
    before = dict(priors())
    priors().update({k: replace(p, spreads=p.spreads | {name: 0}) for k, p in before.items()})
    try:
        yield
    finally:
        priors().update(before)


def run_benchmark(count: int, seed: int) -> bool:
    """Prints tables, and returns whether the promise was kept on the held-out models."""

    def row(name: str, own: Sequence[Day]) -> list[str]:
        sharp = fmean(day.sharp for day in own)
        return [name, *"{:.2f}x {:.1%} {:.1%} {:.1%}".format(*figures(own), sharp).split()]

    header = ["Less work", "Met", "In the worst tenth", "Kept their detail"]
    held_out = days(tables.HELD_OUT, count, seed, Rules())
    groups = {name: [day for day in held_out if day.model == name] for name in tables.HELD_OUT}
    is_kept = all(figures(own)[1] >= LEAST_MET for own in groups.values())
    groups |= {kind: [day for day in held_out if day.kind == kind] for kind in DAYS}
    rows = [row(*pair) for pair in (*groups.items(), ("All", held_out))]
    print(markdown_table(["Held out", *header], rows), flush=True)
    variants = {"Nothing": Rules(), **WITHOUT}.items()
    rows = [row(name, days(tables.FITTED, count, seed, rules)) for name, rules in variants]
    for name in [each for each in priors()["decibels"].spreads if each != "run"]:
        with _without_effect(name):
            rows.append(row(f"The effect {name!r}", days(tables.FITTED, count, seed, Rules())))
    print(f"\n{markdown_table(['Fitted models, without', *header], rows)}")
    return is_kept and figures(held_out)[2] >= LEAST_IN_WORST_TENTH
