"""The model of dB against budget, on recorded trial tables that its priors were not fitted on."""

import random
from statistics import fmean

import numpy as np
import pytest

from slipstream.cache_backends.auto.policy import EvaluationSchedule
from slipstream.cache_backends.learning.advice import Adviser
from slipstream.cache_backends.learning.choosing import Chooser, cheapest, predicted
from slipstream.cache_backends.learning.learned import Learned
from slipstream.cache_backends.learning.records import Picture, Recipe
from slipstream.harness.benchmarks.trials import tables

HELD_OUT = tables.read(tables.HELD_OUT)
JOB = tables.by_job(HELD_OUT["mixture-b-flow 0.01", "own"])[0]
SCORE = JOB[-1][0]


def outcomes(decoder, fidelity, audits=4):
    """Chooses from a few pictures with one trial each, and yields the other pictures' dB."""
    generator = random.Random(0)
    own = (scores for (_, name), scores in HELD_OUT.items() if name == decoder)
    for job in (job for scores in own for job in tables.by_job(scores) for _ in range(12)):
        pictures = generator.sample(job, len(job))
        known = [generator.choice(picture) for picture in pictures[:audits]]
        for picture in pictures[audits:]:
            found = {(s.kind, s.evaluations): s for s in picture if not s.against_half}
            last = picture[-1]
            chooser = Chooser(known, last.job, last.prompt, max(s.learned_from for s in picture))
            options = [each for each in found if chooser.has_scored(each[0])]
            if choice := cheapest(chooser.estimates(options), fidelity, guards_detail=False):
                yield found[choice.kind, choice.evaluations].decibels[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("decoder", "fidelity"), [("own", 30), ("sensitive", 25), ("sensitive", 22)]
)
def test_nine_in_ten_keep_the_fidelity_and_the_margin_is_not_wasted(decoder, fidelity):
    found = sorted(outcomes(decoder, fidelity))
    assert len(found) > 900
    assert fmean(each >= fidelity for each in found) >= 0.9
    assert found[len(found) // 10] < fidelity + 5


def like(decibels, picture, prompt=0, **job):
    changes = {"decibels": (decibels,), "picture": str(picture), "against_half": False}
    changes |= {"prompt": tuple(float(i == prompt) for i in range(12))}
    return SCORE.model_copy(update=changes | {"job": SCORE.job.model_copy(update=job)})


def margin(scores, prompt=0, **job):
    expected = predicted("decibels", scores, [like(0.0, "new", prompt, **job)])
    return float(expected.median[0] - expected.quantile(0.1)[0])


def test_the_margin_narrows_as_scores_agree_and_widens_as_they_scatter():
    margins = [margin([like(30.0, i) for i in range(count)]) for count in (0, 1, 4, 16)]
    assert margins == sorted(margins, reverse=True) and margins[-1] < margins[0] / 2
    assert margin([like(22.0 + 16 * (i % 2), i) for i in range(16)]) > 2 * margins[-1]


def test_seeds_of_one_prompt_are_not_independent_evidence():
    seeds, prompts = ([like(30.0, i, i * step) for i in range(8)] for step in (0, 1))
    assert margin(seeds) < margin(prompts, 11) < margin(seeds, 11)


def test_jobs_share_evidence_by_how_near_they_are():
    scores, count = [like(30.0, i) for i in range(4)], SCORE.job.evaluations
    near, far = ({"evaluations": count * times, "cfg": 3.0 * times} for times in (1.2, 4))
    assert margin(scores) < margin(scores, **near) < margin(scores, **far) < margin([], **far)


def test_audits_that_bring_no_plan_grow_rare_although_savings_are_left():
    """Every third picture scores far lower, so the median is hopeful and no plan is safe."""
    job = SCORE.job.model_copy(update={"evaluations": 16, "adds_noise": True})
    schedule = EvaluationSchedule(np.linspace(1, 0.1, 16), np.ones(16))
    plain = Recipe(kind="plain", evaluations=16)
    new = Picture(job=job, key="", prompt=like(0.0, 0).prompt, image=(0.0,) * 12, recipe=plain)
    trial = {"job": job, "kind": "default", "evaluations": 8, "detail": 1.0}
    scores = [like(45.0 if i % 3 else 10.0, i).model_copy(update=trial) for i in range(30)]
    fast = {"recipe": Recipe(kind="default", evaluations=8), "spent": 8}
    pictures, audits = [new.model_copy(update=fast)] * 40, []
    for queue in range(40):
        learned = Learned(scores=tuple(scores), pictures=tuple(pictures))
        advice = Adviser(learned, new, None, schedule, 30, 30).advice()
        assert advice.first == plain
        audits += [queue] * bool(advice.trials)
        tried = ("default",) * bool(advice.trials)
        pictures.append(new.model_copy(update={"tried": tried, "spent": 16 + 7 * len(tried)}))
    assert audits == [0, 1, 2, 3, 5, 9, 17, 33]


@pytest.mark.parametrize(("decibels", "is_audited"), [(33.0, True), (42.0, False)])
def test_a_prompt_that_scored_low_in_its_only_audit_gets_another(decibels, is_audited):
    job = SCORE.job.model_copy(update={"evaluations": 16, "adds_noise": True})
    schedule = EvaluationSchedule(np.linspace(1, 0.1, 16), np.ones(16))
    trial = {"job": job, "kind": "default", "evaluations": 8, "detail": 1.0}
    scores = [like(42.0, i, i).model_copy(update=trial) for i in range(1, 6)]
    scores.append(like(decibels, 0).model_copy(update=trial))
    plain = Recipe(kind="plain", evaluations=16)
    new = Picture(job=job, key="", prompt=scores[-1].prompt, image=(0.0,) * 12, recipe=plain)
    audited = new.model_copy(update={"tried": ("default",), "spent": 16})
    learned = Learned(scores=tuple(scores), pictures=(audited,))
    assert bool(Adviser(learned, new, None, schedule, 30, 30).advice().trials) == is_audited
