"""Fit Speed Up's priors: `python -m slipstream.harness.benchmarks.trials.priors [--record]`.

They maximise the likelihood of many small stores, each drawn from one model's trial table.
"""

import argparse
import json
import logging
import random
from dataclasses import asdict

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize
from scipy.special import gammaln

from ....cache_backends.learning.choosing import RESULTS, rows_of
from ....cache_backends.learning.records import Score
from ....cache_backends.learning.regression import PRIORS_FILE, Design, Prior
from ...console import say
from ...host import find_host
from ...library import import_comfyui
from . import tables

STORES_A_TABLE = 12
JOBS, PICTURES, TRIALS = 4, 5, 2  # A store has these, each of the one before.
# The tables misjudge these spreads of dB. They hold no LoRA or control. And their prompts fix most
# of a picture, where seeds alone differ by 3 dB on the real weights.
SET_BY_HAND = {"extras": 2.5, "picture": 2.7}


def _store(jobs: list[list[list[Score]]], generator: random.Random) -> list[Score]:
    """Neighbours in a table are of one family, so a store has both near jobs and far ones."""
    first, store = generator.randrange(len(jobs)), []
    for job in generator.sample((jobs * 2)[first : first + JOBS + 2], JOBS):
        for picture in generator.sample(job, PICTURES):
            against_half = generator.choice(picture).against_half
            scores = [each for each in picture if each.against_half == against_half]
            store += generator.sample(scores, min(TRIALS, len(scores)))
    return store


def fitted(result: str, stores: list[list[Score]]) -> Prior:
    rows = (rows_of(result, store) for store in stores)
    data = [(Design(trials), np.array(values)) for trials, values in rows if trials]
    columns = [np.column_stack([*design.features.values(), y]) for design, y in data]
    first = data[0][0]

    def solved(logs: np.ndarray) -> tuple[float, Prior]:
        """Returns the negative log likelihood, with the weights by generalised least squares."""
        freedom, *rest = np.exp(logs).tolist()
        spreads = dict(zip(first.effects, rest, strict=False))
        reaches = dict(zip(first.distances, rest[len(spreads) :], strict=True))
        prior = Prior({}, spreads, reaches, freedom)
        roots = [cho_factor(design.covariance(prior)) for design, _ in data]
        products = np.array([c.T @ cho_solve(r, c) for c, r in zip(columns, roots, strict=True)])
        total, counts = products.sum(0), np.array([len(y) for _, y in data])
        weights = np.linalg.lstsq(total[:-1, :-1], total[:-1, -1], rcond=1e-9)[0]
        squares = products @ np.append(weights, -1) @ np.append(weights, -1)
        cost = (freedom + counts) / 2 * np.log1p(squares / freedom) + counts / 2 * np.log(freedom)
        cost += gammaln(freedom / 2) - gammaln((freedom + counts) / 2)
        cost += [np.log(root.diagonal()).sum() for root, _ in roots]
        named = dict(zip(first.features, weights.tolist(), strict=True))
        return float(cost.mean()), Prior(named, spreads, reaches, freedom)

    spread = float(np.concatenate([y for _, y in data]).std())
    start = np.log([8.0, *[spread / 4] * len(first.effects), *[1.0] * len(first.distances)])
    bounds = [(each - 3, each + 2) for each in start]
    return solved(minimize(lambda logs: solved(logs)[0], start, bounds=bounds, tol=1e-5).x)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true", help="first sample the tables again")
    if parser.parse_args().record:
        import_comfyui(find_host().root, cpu=True)
        from .recording import record

        logging.disable(logging.WARNING)
        recorded = {name: record(*name.split()) for name in (*tables.FITTED, *tables.HELD_OUT)}
        tables.write({(n, d): s for n, own in recorded.items() for d, s in own.items()})
    generator, found = random.Random(0), {}
    jobs = map(tables.by_job, tables.read(tables.FITTED).values())
    stores = [_store(each, generator) for each in jobs for _ in range(STORES_A_TABLE)]
    for result in RESULTS:
        say(f"Fitting {result} on {len(stores)} stores")
        found[result] = asdict(fitted(result, stores))
    found["decibels"]["spreads"] |= SET_BY_HAND
    rounded = json.loads(json.dumps(found), parse_float=lambda text: round(float(text), 4))
    PRIORS_FILE.write_text(json.dumps(rounded, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
