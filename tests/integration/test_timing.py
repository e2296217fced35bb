"""The report's steps, counts and times are those of what really ran."""

import json
import time

import comfy.samplers
import folder_paths
import pytest
import torch
from comfy.patcher_extension import WrappersMP

from slipstream.harness.demo import sampling
from slipstream.nodes.timing_report import TimingReport
from slipstream.runtime.sampling.schedule import OFF_SCHEDULE, Schedule
from support import patches
from support.models import DEPTH, sample, shared_model, timed

pytestmark = pytest.mark.older_comfyui


@pytest.mark.parametrize("sampler", ["heun", "dpm_2", "uni_pc", "dpm_adaptive"])
def test_counts_match_the_blocks_that_ran(cached, wan, sampler):
    result = sample(cached(wan), 8, sampler=sampler)
    assert result.run["calls_reused"] > 0
    assert result.run["blocks_run"] == result.blocks == sum(c["blocks_run"] for c in result.calls)
    assert result.run["blocks_total"] == DEPTH * len(result.calls)
    if sampler == "dpm_adaptive":
        assert result.run["unit"] == "evaluation"
    else:
        assert (result.run["unit"], len(result.run["steps"])) == ("step", 8)


@pytest.mark.parametrize("sampler", sorted(set(comfy.samplers.SAMPLER_NAMES) - set(OFF_SCHEDULE)))
def test_every_core_sampler_keeps_to_its_schedule(sampler):
    """Counting callbacks must give the step that reading the sigma from the device would."""
    model, seen, callbacks = shared_model("flux"), [], []

    def spy(executor, x, sigma, *args):
        seen.append((sigma[0].clone(), len(callbacks)))
        return executor(x, sigma, *args)

    sigmas = torch.tensor([0.95, 0.8, 0.6, 0.4, 0.2, 0.0])
    spied = timed(patches.wrapped(model, spy, WrappersMP.PREDICT_NOISE))
    run = sample(
        spied, 5, sampler=sampler, sigmas=sigmas.clone(), callback=lambda *_: callbacks.append(1)
    ).run
    assert run["unit"] == "step"
    assert [step["sigma"] for step in run["steps"]] == pytest.approx(sigmas[:-1], rel=1e-3)
    by_count = Schedule(comfy.samplers.sampler_object(sampler), sigmas, 1.0)
    by_sigma = Schedule(object(), sigmas, 1.0)
    for sigma, count in seen:
        # One looks two steps ahead and one corrects behind: both count with the step to come.
        slack = sampler in ("heunpp2", "sa_solver_pece")
        assert abs(by_sigma.step_of(sigma, 0) - by_count.step_of(None, count)) <= slack


def test_counts_include_vaces_own_blocks(cached):
    result = sample(cached(shared_model("vace")))
    assert result.reused_steps
    assert (result.run["blocks_run"], result.run["blocks_total"]) == (
        result.blocks,
        6 * (DEPTH + 2),
    )


@pytest.mark.second_device
def test_timing_changes_nothing_and_needs_no_cache(model):
    result = sample(timed(model), cfg=3, seed=4)
    assert result.equals(sample(model, cfg=3, seed=4))
    assert result.run["cache"] is None
    assert result.run["blocks_run"] == result.blocks
    assert result.run["peak_memory"]["bytes"] > 0
    assert result.run["settings"].items() >= {"sampler": "euler", "cfg": 3, "seed": 4}.items()


def test_timing_works_on_either_side_of_a_cache(cached, flux):
    assert (
        sample(timed(cached(flux))).reused_steps == sample(cached(timed(flux))).reused_steps != []
    )


def test_a_delay_lands_in_its_own_step():
    delays = iter([0.4, 0, 0, 0.3, 0, 0, 0])  # heun: two evaluations a step, but one in the last

    def slow(executor, *args, **kwargs):
        time.sleep(next(delays))
        return executor(*args, **kwargs)

    run = sample(timed(patches.wrapped(shared_model("flux"), slow)), 4, sampler="heun").run
    assert run["denoise_step_ms"][0] >= 400
    assert run["denoise_step_ms"][1] >= 300
    assert sum(run["denoise_step_ms"]) <= run["total_ms"]
    assert 200 < run["warmup_ms"] < run["denoise_step_ms"][0]


def test_the_report_node_works_without_a_server(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    for steps in (2, 3):
        sampling.sample(timed(shared_model("flux")), torch.zeros(1, 16, 8, 8), steps)
    first, second = (json.loads(TimingReport.execute(None, "a b/ünï")[0]) for _ in range(2))
    assert [len(run["steps"]) for run in first["runs"][-2:]] == [2, 3]
    assert second["runs"] == []
    files = sorted((tmp_path / "a b").iterdir())
    assert [json.loads(file.read_bytes()) for file in files] == [first, second]
