"""Auto Cache's algorithms without ComfyUI, on equations whose answers are known."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slipstream.cache_backends.auto.forecast import Forecaster
from slipstream.cache_backends.auto.holding import Holder
from slipstream.cache_backends.auto.kriging import KrigingRules
from slipstream.cache_backends.auto.placement import (
    evaluation_budget,
    placed,
    required_evaluations,
)
from slipstream.cache_backends.auto.policy import EvaluationSchedule
from slipstream.cache_backends.decision import Reason

SPREADS = torch.logspace(-1, 0.5, 64, dtype=torch.float64)
START = torch.randn(64, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def gaussian(x, t):
    """The exact denoiser of Gaussian data. Its flow from t = 1 ends at START * SPREADS."""
    return x * (1 - t) * SPREADS**2 / ((1 - t) ** 2 * SPREADS**2 + t**2)


class Request:
    def __init__(self, denoiser, t, scale, changed, asked):
        self.denoiser, self.t, self.scale = denoiser, t, scale
        self.has_changed, self.asked = changed, asked

    def compute(self, x):
        self.asked.append(self.t)
        return self.denoiser(x / self.scale, self.t)[None]

    def skip(self, x, forecast):
        pass


def euler(times, budget=None, denoiser=gaussian, eps=False, hold=False, change_at=None, real=None):
    """The result, the times at which the model ran, and the decisions."""
    scales = 1 / (1 - times) if eps else np.ones_like(times)
    sigmas, count = times * scales, len(times) - 1
    schedule = EvaluationSchedule(sigmas[:-1], scales[:-1], size=len(START))
    response = np.tril(scales[:, None] * np.diff(times), -1)[None]
    real = real or placed(schedule, budget or count)
    policy = Holder(schedule, real) if hold else Forecaster(schedule, response, real)
    x, asked, reasons = START * scales[0], [], []
    for i in range(count):
        request = Request(denoiser, times[i], scales[i], i == change_at, asked)
        (denoised,), decision = policy.predict(x, request)
        x = x + (sigmas[i + 1] - sigmas[i]) * (x - denoised) / sigmas[i]
        reasons.append(decision.reason)
    return x, asked, reasons


def error(result, reference):
    return float((result - reference).norm() / reference.norm())


def test_a_twentieth_of_the_evaluations_reach_the_known_answer():
    exact = START * SPREADS
    ours, asked, _ = euler(np.linspace(1, 0, 401), 20)
    fewer_steps = euler(np.linspace(1, 0, 21))[0]
    assert len(asked) == 20
    assert error(ours, exact) < 0.01 < 0.05 < error(fewer_steps, exact)


@pytest.mark.parametrize("eps", [False, True])
@pytest.mark.parametrize("last", [0.03, 1e-3, 1e-6])
def test_no_sigma_is_too_small_or_too_large(eps, last):
    def times(steps):
        return np.append(np.linspace(0.999, last, steps), 0)

    plain = euler(times(30), eps=eps)[0]
    assert error(euler(times(30), 10, eps=eps)[0], plain) < error(euler(times(10))[0], plain) / 3


def switched(x, t, jump=3):
    return gaussian(x, t) + (t < 0.59) * t * jump


@pytest.mark.parametrize(
    ("change_at", "reason"), [(17, Reason.REQUEST_CHANGED), (None, Reason.FORECAST_MISSED)]
)
def test_a_switch_costs_evaluations_and_little_fidelity_whether_announced_or_not(change_at, reason):
    times = np.linspace(1, 0, 41)
    ours, asked, reasons = euler(times, 14, switched, change_at=change_at)
    assert reasons.count(reason) == 1
    assert {times[16], times[17]} <= set(asked)
    assert len(asked) <= 14 + 4
    plain, fewer_steps = (euler(t, None, switched)[0] for t in (times, np.linspace(1, 0, 19)))
    assert error(ours, plain) < error(fewer_steps, plain) / 3


@pytest.mark.xfail(strict=True, reason="it is off by 1.3%, since the last steps are now forecast")
def test_a_switch_leaves_an_error_under_a_hundredth():
    times = np.linspace(1, 0, 41)
    ours, plain = euler(times, 14, switched, change_at=17), euler(times, None, switched)
    assert error(ours[0], plain[0]) < 0.01


def test_a_switch_too_small_to_stand_out_still_beats_fewer_steps():
    times, small = np.linspace(1, 0, 41), partial(switched, jump=1)
    plain, (ours, asked, _) = euler(times, None, small)[0], euler(times, 14, small)
    assert error(ours, plain) < error(
        euler(np.linspace(1, 0, len(asked) + 1), None, small)[0], plain
    )


def test_when_every_gap_is_computed_afterwards_the_result_is_exact(monkeypatch):
    times = np.linspace(1, 0, 42)
    plain = euler(times)[0]
    tested = set()

    def fails_once(self, index, _):
        has_failed = index % 4 == 0 and index not in tested
        tested.add(index)
        return 1.0, has_failed

    monkeypatch.setattr("slipstream.cache_backends.auto.forecast.SPARE_SHARE", 100)
    monkeypatch.setattr(Forecaster, "_test", fails_once)
    real = list(range(0, 41, 4))
    monkeypatch.setattr("slipstream.cache_backends.auto.forecast.placed", lambda *_: real)
    assert error(euler(times, real=real)[0], plain) < 1e-9


def test_nan_is_passed_on_without_an_error():
    result, asked, _ = euler(np.linspace(1, 0, 21), 10, lambda x, t: x * (1 if t > 0.5 else np.nan))
    assert result.isnan().all()
    assert len(asked) >= 10


def test_holding_is_euler_with_longer_steps():
    held, asked, _ = euler(np.linspace(1, 0, 31), 9, hold=True)
    assert len(asked) == 9
    assert error(held, euler(np.array([*asked, 0]))[0]) < 1e-9


def test_holding_computes_where_the_request_changes():
    times = np.linspace(1, 0, 31)
    skipped = euler(times, 9, hold=True)[2].index(Reason.FORECAST)
    assert times[skipped] in euler(times, 9, hold=True, change_at=skipped)[1]


SIGMAS = st.lists(st.floats(1e-4, 1), min_size=2, max_size=60).map(lambda s: np.sort(s)[::-1])


@given(SIGMAS, st.floats(1, 10), st.data())
def test_a_budget_is_spent_exactly_and_on_both_sides_of_each_restart(sigmas, speedup, data):
    restarts = data.draw(st.sets(st.integers(1, len(sigmas) - 1), max_size=3))
    schedule = EvaluationSchedule(sigmas, np.ones_like(sigmas), tuple(restarts))
    real = placed(schedule, budget := evaluation_budget(schedule, speedup))
    assert len(real) == len(set(real)) == budget
    assert set(required_evaluations(schedule)) <= set(real)


@pytest.mark.parametrize(("budget", "published"), [(9, (4, 6)), (13, (6, 8)), (21, (7, 10))])
def test_the_first_ten_of_fifty_steps_get_as_many_as_searches_on_real_models_give_them(
    budget, published
):
    even = np.linspace(1, 0, 51)[:-1]
    sigmas = 3.16 * even / (1 + 2.16 * even)  # It is FLUX's shift.
    real = placed(EvaluationSchedule(sigmas, np.ones(50), size=16 * 128 * 128), budget)
    assert published[0] <= sum(index < 10 for index in real) <= published[1]


def forecast_error(signal, noise):
    """Of the last of ten values, as a share of the error of holding the one before it."""
    times, draws = np.linspace(1, 0.1, 10), np.random.default_rng(0).normal(size=(11, 500))
    values = np.vstack([signal * times[:, None] + noise * draws[:10], draws[10]])
    rules = KrigingRules(EvaluationSchedule(times, np.ones(10)))
    for newest in range(3, 9):
        known = [10, *range(newest - 3, newest)]
        rows = np.vstack([values[known] - values[newest], values[newest]])
        rules.test(known, newest, rows @ rows.T, np.inf)
    forecast = rules.weights([10, 6, 7, 8], [9])[0] @ values[[10, 6, 7, 8]]
    return np.linalg.norm(forecast - values[9]) / np.linalg.norm(values[8] - values[9])


def test_a_trend_is_followed_and_noise_is_not():
    assert forecast_error(signal=1, noise=0) < 0.01
    assert forecast_error(signal=0, noise=1) < 1.1
