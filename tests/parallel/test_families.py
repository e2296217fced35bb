"""Every family in workers against one process, within 1e-4 in fp32. docs/models.md lists these."""

from functools import cache, partial

import pytest

from slipstream.runtime.models.registry import find_family
from slipstream.runtime.parallel.host.arrangement import Settings
from slipstream.runtime.parallel.host.proxy import load_in_workers
from support.models import auto_cache, cache_dit, sample, teacache
from support.workers.jobs import JOBS
from support.workers.loading import assert_close
from support.zoo import ZOO, SpecimenFile, specimen_model

every_job = pytest.mark.parametrize("job", JOBS, ids=str)
LAST_JOBS = {ZOO[job.model].config: job for job in JOBS}  # one for each class
VARIANTS = {  # what to add, and the fewest steps in which it skips one
    "plain": (lambda model: model, 2),
    "TeaCache": (teacache, 4),
    "Cache-DiT": (partial(cache_dit, threshold=1.0, warmup=1), 3),
    "Auto Cache": (auto_cache, 8),
}


def quick_for(jobs):
    """Every job, but the others only with --thorough."""
    quick = set(map(id, jobs))
    cases = [
        pytest.param(job, marks=[pytest.mark.thorough] * (id(job) not in quick)) for job in JOBS
    ]
    return pytest.mark.parametrize("job", cases, ids=str)


def run(model, job, variant):
    add, steps = VARIANTS[variant]
    return sample(add(model), steps, cfg=job.cfg if variant == "plain" else 1.0, **job.keywords())


@cache
def in_one_process(index, variant):
    return run(specimen_model(JOBS[index].model), JOBS[index], variant)


def assert_same(job, devices, variants, **settings):
    model = load_in_workers(
        SpecimenFile("specimen", {"name": job.model}),
        tuple(devices.split(",")),
        Settings(**settings),
    )
    for variant in variants:
        index = [each is job for each in JOBS].index(True)
        ours, expected = run(model, job, variant), in_one_process(index, variant)
        assert_close(ours, expected)
        if variant != "plain":
            assert ours.reused_steps == expected.reused_steps != []
            distances = [
                [call["distance"] or 0 for call in each.calls] for each in (ours, expected)
            ]
            assert distances[0] == pytest.approx(distances[1], rel=1e-2)


@every_job
def test_ulysses_on_two_ranks(two, job, thorough):
    # Auto Cache works in the host and sees only latents, so one job of a class covers it.
    is_last = job is LAST_JOBS[ZOO[job.model].config]
    variants = VARIANTS if thorough or is_last else ["plain", "TeaCache", "Cache-DiT"]
    assert_same(job, two, variants, layout="ulysses")


@quick_for(LAST_JOBS.values())
def test_ring_on_three_ranks(three, job, thorough):
    # The layout changes only attention, and test_same_results.py has each cache under Ring.
    assert_same(job, three, VARIANTS if thorough else ["plain"], layout="ring")


@quick_for(LAST_JOBS.values())
@pytest.mark.parametrize("weights", ["sharded", "tensor_parallel"])
def test_divided_weights_on_two_ranks(two, job, weights, thorough):
    # TeaCache's first steps are plain ones.
    assert_same(job, two, ["plain"] * thorough + ["TeaCache"], weights=weights)


@quick_for(LAST_JOBS[config] for config in ("Flux", "WAN21_T2V", "LTXAV", "MiniMaxH3"))
@pytest.mark.parametrize(
    "settings",
    [{"weights": "sharded", "layout": "hybrid"}, {"weights": "tensor_parallel"}],
    ids=str,
)
def test_divided_weights_on_four_ranks(four, job, settings):
    assert_same(job, four, ["plain"], **settings)


def test_every_model_with_a_plan_has_a_job():
    planned = {name for name in ZOO if find_family(specimen_model(name).model).shard_plan}
    assert {job.model for job in JOBS} == planned
