"""Fit Speed Up's priors: `python -m slipstream.harness.benchmarks.trials.priors [--record]`.

They maximise the likelihood of many small stores, each drawn from one model's trial table.
"""

import argparse
import json
import logging
import random
from dataclasses import asdict
from statistics import fmean

import numpy as np
import torch

from ....cache_backends.deciding.choosing import add_forecasts, observations
from ....cache_backends.deciding.records import FastKind, Score
from ....cache_backends.deciding.regression import PRIORS_FILE, Design, Prior
from ...console import say
from ...host import find_host
from ...library import import_comfyui
from . import tables

STORES_A_TABLE = 30
WORKS, PICTURES, RUNS = 5, 4, 2  # A store has this many of each, for each one of the one before.
MOST_DB = 45  # Beyond this, rounding to bytes flattens a curve, which no choice is about.
PULL = 0.01  # It keeps a number that the tables say nothing of near its start.


def _usual_db(pictures: list[tables.Recorded], kind: FastKind, budget: int) -> float:
    return fmean(filter(None, (each.value(each.decoder, kind, budget) for each in pictures)))


def _store(table: tables.Table, generator: random.Random) -> list[Score]:
    store = []
    for work in generator.sample(list(table), min(WORKS, len(table))):
        pictures = table[work]
        for number, picture in enumerate(generator.sample(pictures, PICTURES)):
            options = [each for each in picture.budgets() if _usual_db(pictures, *each) < MOST_DB]
            for kind, budget in generator.sample(options, min(RUNS, len(options))):
                store.append(picture.score(kind, budget, f"{work} {number}"))
    return store


def _stacked(arrays: list[np.ndarray], axes: int) -> torch.Tensor:
    """Pads the last `axes` axes with zeros, so that all stores are solved as one batch."""
    size = max(each.shape[-1] for each in arrays)
    widths = [[(0, 0)] * (a.ndim - axes) + [(0, size - a.shape[-1])] * axes for a in arrays]
    return torch.tensor(np.array(list(map(np.pad, arrays, widths))), dtype=torch.float64)


def fitted(data: list[tuple[Design, np.ndarray]]) -> Prior:
    """Maximises the likelihood, with the weights by generalised least squares."""
    first, known = data[0][0], _stacked([~np.isnan(y) for _, y in data], 1)
    columns = _stacked([np.nan_to_num([*d.features.values(), y]) for d, y in data], 1)
    columns = (columns * known[:, None]).mT
    of_model, of_settings, squares = (
        _stacked([np.array([*getattr(design, name).values()], float) for design, _ in data], 2)
        for name in ("of_model", "of_settings", "distances")
    )
    sizes = [1, len(first.of_model), len(first.of_settings), len(first.distances)]
    spread = float(np.nanstd(np.concatenate([y for _, y in data])))
    start = torch.tensor(np.repeat([8.0, spread / 4, spread / 4, 1.0], sizes)).log()
    logs, counts = start.clone().requires_grad_(), known.sum(1)

    def solved() -> tuple[torch.Tensor, torch.Tensor]:
        freedom, *spreads, reaches = logs.exp().split(sizes)
        model, settings, apart = (
            torch.einsum("e,seij->sij", factors, matrices)
            for factors, matrices in zip(
                (spreads[0] ** 2, spreads[1] ** 2, reaches**-2),
                (of_model, of_settings, squares),
                strict=True,
            )
        )
        covariance = (model + settings * (-apart).exp()) * known[:, None] * known[..., None]
        root = torch.linalg.cholesky(covariance + torch.diag_embed(1 + 1e-6 - known))
        whitened = torch.linalg.solve_triangular(root, columns, upper=False)
        rows = whitened.detach().flatten(0, 1)
        weights = torch.linalg.lstsq(rows[:, :-1], rows[:, -1:], driver="gelsd").solution
        left = (whitened[..., :-1] @ weights - whitened[..., -1:]).square().sum((1, 2))
        cost = (freedom + counts) / 2 * (left / freedom).log1p() + counts / 2 * freedom.log()
        cost += (freedom / 2).lgamma() - ((freedom + counts) / 2).lgamma()
        cost += root.diagonal(0, 1, 2).log().sum(1)
        return cost.mean() + PULL * (logs - start).square().sum(), weights[:, 0]

    def step() -> torch.Tensor:
        optimiser.zero_grad()
        (cost := solved()[0]).backward()
        return cost

    optimiser = torch.optim.LBFGS([logs], max_iter=50, line_search_fn="strong_wolfe")
    optimiser.step(step)
    freedom, *rest = logs.exp().tolist()
    spreads = dict(zip([*first.of_model, *first.of_settings], rest, strict=False))
    reaches = dict(zip(first.distances, rest[len(spreads) :], strict=True))
    weights = dict(zip(first.features, solved()[1].tolist(), strict=True))
    return Prior(weights, spreads, reaches, freedom)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true", help="first sample the tables again")
    if parser.parse_args().record:
        import_comfyui(find_host().root, cpu=True)
        from .recording import record

        logging.disable(logging.WARNING)
        tables.write(row for name in (*tables.FITTED, *tables.HELD_OUT) for row in record(name))
    generator = random.Random(0)
    own = [tables.read(name, decoder) for name in tables.FITTED for decoder in tables.DECODERS]
    stores = [observations(_store(each, generator)) for each in own for _ in range(STORES_A_TABLE)]
    found = {}
    for result in ("forecasts", "decibels", "detail"):
        say(f"Fitting {result} on {len(stores)} stores")
        prior = fitted([(design, results[result]) for design, results in stores])
        found[result] = asdict(prior)
        if result == "forecasts":
            for design, results in stores:
                add_forecasts(design, results[result], prior)
    rounded = json.loads(json.dumps(found), parse_float=lambda text: round(float(text), 4))
    PRIORS_FILE.write_text(json.dumps(rounded, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
