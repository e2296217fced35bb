"""The planner, on a linear model whose paths can be written down."""

import numpy as np
import pytest
import torch

from slipstream.cache_backends.auto.policy import EvaluationSchedule
from slipstream.cache_backends.profiles.bands import Bands
from slipstream.cache_backends.profiles.planning import Planner
from slipstream.cache_backends.profiles.statistics import PathStatistics, square_root


def planner(count):
    """Euler on Gaussian pictures, whose directions have spreads from 0.001 to 10."""
    times, variances = np.linspace(1, 0, count + 1), np.geomspace(1e-6, 100, 400)
    x, path = np.ones(400), [np.ones(400)]
    for t, step in zip(times, np.diff(times), strict=False):
        path.append(x * (t - (1 - t) * variances) / (t**2 + (1 - t) ** 2 * variances))
        x = x + step * path[-1]
    products = np.array([np.array(path) @ np.array(path).T / 400] * 2)
    statistics = PathStatistics(1, np.array([400, 400]), products, np.zeros((3, 2, 1, count)))
    response = np.tril(np.tile(np.diff(times), (count + 1, 1)), -1)[None]
    return Planner(statistics, EvaluationSchedule(times[:-1], np.ones(count)), response)


@pytest.mark.parametrize(("count", "budgets"), [(8, range(2, 8)), (80, (4, 8, 20, 40, 60))])
def test_more_evaluations_are_never_worse(count, budgets):
    """At 40 of 80, known tensors are all but dependent."""
    own = planner(count)
    plans = [own.plan(own.searched(budget)) for budget in budgets]
    for plan, budget in zip(plans, budgets, strict=True):
        assert plan.real[0] == 0 and len(set(plan.real)) == budget and max(plan.real) < count
    errors = np.array([own.error_of(plan) for plan in plans])
    assert (errors[1:] < np.maximum(errors[:-1], 1e-6)).all()


def test_a_singular_matrix_has_a_triangular_root():
    vectors = np.random.default_rng(0).normal(size=(9, 3))
    root = square_root(vectors @ vectors.T)
    np.testing.assert_allclose(np.tril(root) @ np.tril(root).T, vectors @ vectors.T, atol=1e-12)


@pytest.mark.parametrize(
    "shapes", [[(2, 4, 6, 5)], [(1, 4, 3, 6, 5)], [(2, 4, 3, 6, 5), (2, 8, 7)]]
)
def test_bands_add_up_to_the_latent(shapes):
    x = torch.cat([torch.randn(shape).flatten(1) for shape in shapes], 1)[:, None]
    bands = Bands(shapes, None)
    assert len(bands.split(x)) == 2 * len(shapes)
    torch.testing.assert_close(bands.join(bands.split(x), x.shape), x)
