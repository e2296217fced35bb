"""TeaCache's schedule against values worked out from the published rule."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slipstream.cache_backends.coefficients import POLYNOMIALS
from slipstream.cache_backends.decision import Tokens
from slipstream.cache_backends.teacache import TeaCache, TeaCacheConfig


def decisions(name, changes, output_change=0.1, **settings):
    """Feeds a signal that grows by each relative change in turn."""
    config = TeaCacheConfig(**{"max_consecutive_skips": -1, **settings})
    cache, results = TeaCache(config, POLYNOMIALS.get(name), len(changes) + 1), []
    signal = torch.ones(1, 2, 4, dtype=torch.float64)
    for step, change in enumerate([0.0, *changes]):
        signal = signal * (1 + change)
        results.append(cache.decide(signal, step))
        if not results[-1].reuse:
            cache.remember(Tokens(torch.full((1, 2, 4), (1 + output_change) ** step)))
    return results


def pattern(results):
    return "".join("." if decision.reuse else "C" for decision in results)


def test_flux_accumulates_until_the_threshold():
    # p(0.05) = 0.003117 - 0.035473 + 0.139639 - 0.191011 + 0.264231 = 0.180503
    # p(0.10) = 0.049865 - 0.283782 + 0.558554 - 0.382021 + 0.264231 = 0.206847
    # p(0.20) = 0.797843 - 2.270253 + 2.234218 - 0.764043 + 0.264231 = 0.261995
    results = decisions("flux", [0.05, 0.1, 0.05, 0.2, 0.1, 0.05, 0.05], rel_l1_thresh=0.4)
    assert pattern(results) == "C..C.C.C"
    sums = [0.180503, 0.387350, 0.567853, 0.261995, 0.468842, 0.180503, 0.361006]
    assert [d.distance for d in results[1:]] == pytest.approx(sums, abs=1e-5)
    assert results[-1].reason == "last_step"


def test_retention_computes_five_steps_and_may_skip_the_last():
    # p(0.02) = -0.048531 + 0.392430 - 1.062122 + 1.174730 - 0.315584 = 0.140923
    results = decisions("wan2.1_t2v_14B_ret_mode", [0.02] * 9, rel_l1_thresh=0.3)
    assert pattern(results) == "CCCCC..C.."
    assert results[5].distance == pytest.approx(0.140923, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("wan2.1_t2v_14B", 0.0),  # -13.02, which would pay for dozens of skips
        ("wan2.1_t2v_14B_ret_mode", 0.1),  # -2.3
        ("wan2.1_t2v_14B_ret_mode", 0.081),  # still positive, but falling
        ("flux-kontext", 0.3),
    ],
)
def test_out_of_range_computes(name, change):
    results = decisions(name, [change] * 8, rel_l1_thresh=5)
    assert pattern(results) == "C" * 9
    assert results[6].reason == "out_of_range"


def test_the_window_is_in_steps():
    results = decisions("flux", [0.05] * 9, rel_l1_thresh=5, start_percent=0.3, end_percent=0.6)
    assert pattern(results) == "CCC....CCC"


@pytest.mark.parametrize("signal_change", [0.001, 0.5])
def test_self_calibration_follows_the_output_whatever_the_signals_scale(signal_change):
    results = decisions(None, [signal_change] * 8, output_change=0.1, rel_l1_thresh=0.25)
    assert pattern(results) == "CC..C..CC"
    assert results[2].distance == pytest.approx(0.1, rel=1e-3)


@given(
    name=st.sampled_from([None, *POLYNOMIALS]),
    changes=st.lists(st.floats(0, 2) | st.just(float("nan")), min_size=1, max_size=30),
    threshold=st.floats(0.01, 10),
    limit=st.integers(0, 4),
)
def test_guards_hold_for_any_signal(name, changes, threshold, limit):
    results = decisions(name, changes, rel_l1_thresh=threshold, max_consecutive_skips=limit)
    assert not results[0].reuse
    assert "." * (limit + 1) not in pattern(results)
    assert all(0 <= d.distance < threshold for d in results if d.reuse)
