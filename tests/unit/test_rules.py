"""Speed Up's rules and its model of dB, on trial tables that nothing was fitted or chosen on."""

from itertools import accumulate

import pytest

from slipstream.cache_backends.deciding.choosing import estimates, paired_loss
from slipstream.cache_backends.deciding.records import Account, FastRun
from slipstream.cache_backends.deciding.rules import Adviser, Rules
from slipstream.harness.benchmarks.trials import replay, tables

TABLE = tables.read("large-b-flow 0.01", "own")
SCORE = TABLE["usual"][0].score("default", 7, "")


def like(decibels, picture, **changes):
    return SCORE.model_copy(update={"decibels": (decibels,), "picture": str(picture), **changes})


def margin(scores, **changes):
    settings = SCORE.settings.model_copy(update=changes)
    (found,) = estimates(scores, [FastRun(settings=settings, kind="default", evaluations=7)])
    return found.median - found.safe


@pytest.fixture(scope="module")
def days(pytestconfig):
    return replay.days(
        tables.HELD_OUT, 8 if pytestconfig.getoption("--thorough") else 2, 7, Rules()
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", tables.HELD_OUT)
def test_nine_in_ten_keep_the_fidelity_on_each_model(days, model):
    less_work, met, _ = replay.figures([day for day in days if day.model == model])
    assert met >= 0.9 and less_work > 1.2


@pytest.mark.slow
def test_three_in_four_keep_it_in_the_worst_tenth_of_stores(days):
    assert replay.figures(days)[2] >= 0.75


@pytest.mark.slow
def test_the_three_guarantees_of_cost(days):
    for day in days:
        pairs = list(zip(day.plain, day.spent, strict=True))
        assert all(spent <= 1.5 * plain * (1 + 1e-9) for plain, spent in pairs)
        over = accumulate(spent - 1.03 * plain for plain, spent in pairs)
        assert all(a <= b for a, b in zip(over, accumulate(day.plain, max), strict=True))
        assert day.kind != "Steady" or "distilled" in day.model or day.spent[0] <= day.plain[0]


def test_the_margin_narrows_as_scores_agree_and_widens_as_they_scatter():
    margins = [margin([like(30.0, i) for i in range(count)]) for count in (0, 1, 4, 16)]
    assert margins == sorted(margins, reverse=True) and margins[-1] < margins[0] / 2
    assert margin([like(22.0 + 16 * (i % 2), i) for i in range(16)]) > 2 * margins[-1]


def test_settings_share_evidence_by_how_near_they_are():
    scores = [like(30.0, i) for i in range(4)]
    near, far = ({"evaluations": round(28 * times), "cfg": 3.0 * times} for times in (1.2, 4))
    assert margin(scores) < margin(scores, **near) < margin(scores, **far) < margin([], **far)


def test_runs_whose_forecasts_miss_more_get_more_evaluations_with_no_check():
    scores = [like(35.0, i) for i in range(4)]
    worse = [like(0, i, forecast_db=SCORE.forecast_db - 15).unscored() for i in range(4, 7)]
    usual, careful = (Adviser(SCORE.settings, 25, 25, scores, runs) for runs in ([], worse))
    assert usual.choice.evaluations < careful.choice.evaluations
    assert usual.likely_decibels(worse[0]) < usual.likely_decibels(SCORE.unscored()) - 3


def test_one_unlucky_score_does_not_end_its_chances():
    run = 28 * 2**SCORE.settings.size
    scores, account, checks = [like(10.0, i) for i in range(2)], Account(plain=run, checks=run), []
    for queue in range(60):
        advice = Adviser(SCORE.settings, 25, 25, scores, account=account).advice()
        checks += [queue] if advice.trial else []
        account = account.after(run, run, 1.5 * run if advice.trial else run)
    assert checks == [18, 37, 56]


def test_a_profile_loses_only_on_the_same_pictures():
    apart = [like(40.0, 0), like(30.0, 1, kind="profile")]
    assert paired_loss(apart, 7) == 0
    assert paired_loss([*apart, like(37.0, 0, kind="profile")], 7) == 3
