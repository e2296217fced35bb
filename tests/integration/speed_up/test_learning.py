"""Speed Up starts fast, goes on checking, and pays only while it can gain."""

import re
from functools import cache
from itertools import accumulate
from types import SimpleNamespace

import comfy.sample
import comfy.samplers
import comfy.utils
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_model_advanced import ModelSamplingFlux
from comfy_extras.nodes_slg import SkipLayerGuidanceDiT

from slipstream.harness.benchmarks.fidelity.roughness import roughened
from slipstream.harness.benchmarks.fidelity.subjects import Setting, subject
from slipstream.harness.benchmarks.speed_up import steady as benchmark
from slipstream.harness.demo.sampling import random_text
from slipstream.harness.host import PACK_ROOT
from slipstream.nodes.measure_fidelity import MeasureFidelity
from slipstream.nodes.speed_up import SpeedUp
from slipstream.runtime.methods.speed_up.report import MEANINGS
from support import patches
from support.models import auto_cache, empty_latent, learning, sample, shared_model
from support.speed_up import (
    STEPS,
    VAE,
    cost,
    decibels,
    demo_job,
    queues,
    report,
    sped_up,
    stored,
)


@pytest.mark.older_comfyui
@pytest.mark.second_device
def test_the_first_queue_gives_the_half_run_and_every_seed_repeats(flux):
    model, plain = sped_up(flux), sample(flux, STEPS)
    made = [sample(model, STEPS, seed=seed) for seed in range(7)]
    reports = [each.run["cache"] for each in made]
    assert made[0].equals(sample(auto_cache(flux), STEPS)) and cost(reports[0]) <= 0.8
    assert [each.blocks / plain.blocks for each in made] == pytest.approx(list(map(cost, reports)))
    assert max(accumulate(cost(each) - 1 for each in reports)) < 0
    assert [each["used"] for each in reports[:3]] == ["default", "plain", "default"]
    assert cost(reports[-1]) < 0.5 and not any(each["warning"] for each in reports)
    decodes = sum(bool(each["extra_evaluations"]) for each in reports) / STEPS
    saved = len(reports) / (sum(map(cost, reports)) + decodes)
    assert f"on this model, checks included: {saved:.1f}x less work" in made[-1].message
    for seed, first in enumerate(made):
        again = sample(sped_up(flux), STEPS, seed=seed)
        assert again.equals(first) and again.run["cache"]["extra_evaluations"] == 0


@pytest.mark.parametrize(
    ("fidelity", "job"),
    [
        (25, {"steps": 12}),
        (40, {}),
        (25, {"sampler": "euler_cfg_pp", "cfg": 1.5}),
        (25, {"sampler": "euler_ancestral"}),
    ],
    ids=str,
)
def test_the_plain_run_is_the_reference_where_the_half_run_cannot_serve(fidelity, job):
    model, job = shared_model("flux"), {"steps": STEPS} | job
    count = 2 if job["steps"] >= 18 else 1  # A long run's first picture is not checked.
    made = [sample(sped_up(model, fidelity), seed=seed, **job) for seed in range(count)]
    assert all(each.equals(sample(model, seed=seed, **job)) for seed, each in enumerate(made))
    *first, checked = (cost(each.run["cache"]) for each in made)
    assert set(first) <= {1} and 1 < checked <= 1.5


def test_two_fast_runs_that_are_off_alike_are_caught_by_a_plain_one():
    def kicked(apply, call):
        """Only the plain run makes a fifteenth call."""
        sigma = float(call["timestep"][0])
        run[:] = [*(each for each in run if each > sigma and run[-1] > sigma), sigma]
        kick = 30 * (len(run) == 15) * patches.seeded(1, 16, 8, 8)
        return apply(call["input"], call["timestep"], **call["c"]) + kick.to(call["input"])

    model, run = shared_model("flux").clone(), []
    model.set_model_unet_function_wrapper(kicked)
    reports = queues(sped_up(model), 9)
    assert reports[0]["used"] == "default" and reports[0]["later_evaluations"] < 10
    assert [each["used"] for each in reports[-2:]] == ["plain"] * 2


def test_checks_grow_rare_and_never_end():
    reports = queues(sped_up(shared_model("flux"), 15), 44, 8)
    checks = [index for index, each in enumerate(reports) if each["state"] == "learning"]
    assert checks[1] < 4 and len(checks) == 3 and checks[-1] > 24


CHANGES = {
    "mask": lambda m: (
        m,
        {"noise_mask": torch.eye(8)[None, None].cummax(-1).values.flip(-1).triu()},
    ),
    "size": lambda m: (m, {"latent": empty_latent(m, side=16)}),
    "LoRA": lambda m: (patches.lora(m, 0.1), {}),
    "control": lambda m: (m, {"positive": random_text(1, control=patches.FixedControl())}),
    "prompt": lambda m: (m, {"positive": random_text(7, 11)}),
    "sampler": lambda m: (m, {"sampler": "dpmpp_2m"}),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.older_comfyui
def test_a_change_starts_from_what_the_model_has_shown(settled, change):
    model, job = CHANGES[change](settled)
    fast = sample(sped_up(model), STEPS, **job)
    assert fast.run["cache"]["state"] == "settled" and cost(fast.run["cache"]) < 0.6
    assert decibels(sample(model, STEPS, **job), fast) > 25


def test_a_plot_of_lora_strengths_is_cheaper_than_plain_sampling():
    model = shared_model("flux")
    reports = [report(sped_up(patches.lora(model, step / 10)), 8) for step in range(1, 13)]
    assert sum(map(cost, reports)) < 12 and sum(cost(each) > 1 for each in reports) == 2


def test_jobs_that_differ_in_steps_denoise_cfg_shift_or_fidelity_share_evidence(settled):
    shifted = ModelSamplingFlux().patch(settled, 1.15, 0.5, 768, 768)[0]
    for model, job in (
        (sped_up(settled), {"steps": 26}),
        (sped_up(settled), {"denoise": 0.6}),
        (sped_up(settled), {"cfg": 1.3}),
        (sped_up(shifted), {}),
        (sped_up(settled, 30), {}),
    ):
        found = report(model, **job)
        assert found["state"] == "settled" and cost(found) < 0.6, job


def test_a_picture_whose_forecasts_miss_more_is_sampled_again_or_says_so(settled):
    def rough(apply, call):
        noise = patches.seeded(1, 16, 8, 8, seed=round(float(call["timestep"][0]) * 1e5))
        return apply(call["input"], call["timestep"], **call["c"]) + 0.5 * noise.to(call["input"])

    model, shown = settled.clone(), []
    model.set_model_unet_function_wrapper(rough)
    ours = sample(sped_up(model, 33), STEPS, callback=lambda _, x0, *rest: shown.append(x0))
    assert "not close enough" in ours.message and cost(ours.run["cache"]) <= 1.5
    assert ours.equals(sample(model, STEPS, callback=lambda _, x0, *rest: shown.append(x0)))
    assert shown[-1].equal(shown[-1 - STEPS])  # It is the sampler's denoised_output.


def test_an_easy_prompt_does_not_speak_for_a_hard_one():
    model = subject("demo-flux").model
    easy = queues(sped_up(model, 30), 4, 28, **demo_job("red ball grass left"))[-1]
    job = demo_job("white ring slate")
    hard = [sample(sped_up(model, 30), 28, seed=seed, **job) for seed in range(8)]
    assert hard[0].run["cache"]["estimate"] < easy["estimate"]
    found = [decibels(sample(model, 28, seed=seed, **job), each) for seed, each in enumerate(hard)]
    assert sum(each >= 30 for each in found) >= 6  # That is the promise for the worst stores.


@pytest.mark.parametrize(
    ("steps", "sampler"), [(6, "euler"), (8, "euler"), (4, "lcm"), (11, "euler_ancestral")]
)
def test_a_job_that_cannot_gain_is_tried_and_then_stops_paying(steps, sampler):
    model = shared_model("flux")
    reports = queues(sped_up(model, 70), 6, steps, sampler=sampler)
    assert 0 < sum(cost(each) - 1 for each in reports) <= 1 and max(map(cost, reports)) <= 1.5
    assert (
        cost(reports[-1]) == 1
        and "no faster way that keeps a fidelity of 70" in reports[-1]["message"]
    )


def test_above_a_draft_it_refuses_a_plan_that_blurs():
    def decode(latent):
        """Its pictures have faint detail, which fades as a latent leaves its plain run's."""
        plain = min(plains, key=lambda each: float((each - latent).norm()))
        kept = torch.exp(-20 * (latent - plain).norm() / plain.norm())
        return 0.5 + 0.03 * kept * patches.seeded(1, 32, 32, 3)

    model = shared_model("flux")
    plains = [sample(model, 12, seed=100 + queue).latent for queue in range(5)]
    vae = SimpleNamespace(decode=decode)
    draft = queues(sped_up(model, 22, vae=vae), 5, 12)[-1]
    guarded = report(sped_up(model, 23, vae=vae), 12, seed=100)
    assert min(score.detail for score in stored(model).scores) < 0.9
    points = [p for p in guarded["expected"] if p["evaluations"] < guarded["later_evaluations"]]
    assert max(each["tenth_percentile"] for each in points) > 23
    assert draft["later_evaluations"] < guarded["later_evaluations"]


def test_its_estimate_is_near_what_pictures_then_measure(settled):
    made = {seed: sample(sped_up(settled), STEPS, seed=seed) for seed in range(8)}
    errors = [
        decibels(sample(settled, STEPS, seed=seed), each) - each.run["cache"]["estimate"]
        for seed, each in made.items()
        if not each.run["cache"]["extra_evaluations"]
    ]
    assert len(errors) > 4 and max(map(abs, errors)) < 3


def test_it_learns_from_measure_fidelity_which_names_a_miss(settled):
    def coarse(latent):
        return VAE.decode(latent * 50)

    for seed, vae in enumerate((VAE, SimpleNamespace(decode=coarse))):
        before = report(sped_up(settled), seed=seed)["checked_pictures"]
        run = sample(MeasureFidelity.execute(sped_up(settled), vae)[0], STEPS, seed=seed).run
        assert run["cache"]["checked_pictures"] == before + 1
        assert ("under the 25 dB" in run["fidelity"]["message"]) == (vae is not VAE)
        if vae is VAE:
            measured = pytest.approx(run["fidelity"]["psnr"], abs=0.06)
            assert stored(settled).scores[-1].decibels[0] == measured
            assert run["cache"]["estimate"] == measured and "dB" not in run["cache"]["message"]


@pytest.mark.older_comfyui
def test_one_bar_covers_the_picture_and_its_trials(monkeypatch):
    shown = []
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda *a, **_: shown.append(a[:2]))
    first = report(
        sped_up(shared_model("flux")), 12, callback=lambda i, *a: shown.append((i + 1, a[2]))
    )
    shares = [done / total for done, total in shown]
    assert len(shown) >= 12 + first["extra_evaluations"]
    assert shares == sorted(shares) and shares[11] < 0.9 and shares[-1] == 1


def test_a_patch_that_starts_in_mid_run_is_counted_and_stays_within_the_cost():
    guided = SkipLayerGuidanceDiT.execute(shared_model("flux"), 0.3, 0.1, 0.5, "1", "0", 0.0)[0]
    plain, made = sample(guided, 20), [sample(sped_up(guided), 20, seed=s) for s in range(7)]
    assert all(each.blocks <= 1.5 * plain.blocks for each in made)
    assert made[3].blocks == made[3].run["blocks_run"] < 0.5 * plain.blocks


def test_a_prompt_on_a_short_range_is_never_skipped():
    def job(strength):
        extra = random_text(3, start_percent=0.3, end_percent=0.6, strength=strength)
        return {"positive": random_text(1) + extra}

    queues(model := sped_up(shared_model("flux"), 15), 3, **job(1))
    weak, strong = (sample(model, STEPS, **job(strength)) for strength in (1, 10))
    assert weak.reused_steps and not weak.equals(strong)


def test_a_sampler_that_cannot_be_forecast_gets_the_plain_picture_and_a_warning():
    model, job = shared_model("flux"), {"sampler": "dpm_adaptive"}
    result = sample(sped_up(auto_cache(model)), 4, **job)
    assert result.equals(sample(model, 4, **job)) and result.run["cache"]["warning"]
    assert "replaced the Auto Cache" in result.message


def test_forecasts_that_fail_never_leave_a_ruined_picture(settled):
    model = roughened(settled, "1")
    result = sample(sped_up(model), STEPS)
    assert result.equals(sample(model, STEPS)) or result.run["cache"]["warning"]
    assert sample(sped_up(model), STEPS, seed=1).equals(sample(model, STEPS, seed=1))


@pytest.mark.slow
def test_two_samplers_keep_the_promise_on_the_final_video():
    setting = Setting("demo-wan", "simple", "euler", 16, 7)
    result = benchmark.measure(benchmark.Case(setting, 25, switch=8), 5)
    assert result.met == 5 and benchmark.less_work(result.queues[3:]) > 1.1


def test_the_default_and_what_the_values_mean():
    (fidelity,) = (each for each in SpeedUp.define_schema().inputs if each.id == "fidelity")
    table = re.findall(r"^\| (\d+) \| (.*) \|$", (PACK_ROOT / "docs/speed-up.md").read_text(), re.M)
    assert fidelity.default == 25
    assert {int(db): words.lower() for db, words in table} == {
        k: v.lower() for k, v in MEANINGS.items()
    }


@cache
def steady_row(row):
    return benchmark.measure(benchmark.standard_cases(7)[row])


@pytest.mark.thorough
@pytest.mark.parametrize("row", [1, 3, 8])
def test_the_promise_on_the_demo_flux(row):
    assert steady_row(row).met >= benchmark.LEAST_MET


TOO_CAREFUL = "2.18x in the last 20, not 2.3x: two checks leave a margin of 7 dB for 20 queues"


@pytest.mark.thorough
@pytest.mark.parametrize(
    "row", [pytest.param(1, marks=pytest.mark.xfail(strict=True, reason=TOO_CAREFUL)), 3, 8]
)
def test_the_speeds_on_the_demo_flux(row):
    assert steady_row(row).is_on_target


def with_a_step_counter(model):
    """As Spectrum for FLUX does, it counts the evaluations of one sampling call."""

    def begin(executor, *args, **kwargs):
        counted.clear()
        return executor(*args, **kwargs)

    def count(executor, *args, **kwargs):
        counted.append(1)
        assert len(counted) <= STEPS
        return executor(*args, **kwargs)

    counted, model = [], patches.wrapped(model, begin, WrappersMP.OUTER_SAMPLE)
    return patches.wrapped(model, count, WrappersMP.PREDICT_NOISE)


@pytest.mark.older_comfyui
def test_beside_a_wrapper_that_counts_one_run_s_steps_nothing_is_sampled_twice(settled):
    model = with_a_step_counter(settled)
    made = sample(sped_up(model), STEPS)
    assert made.equals(sample(settled, STEPS)) and made.run["cache"]["estimate"] is None
    measured = sample(MeasureFidelity.execute(auto_cache(model), VAE)[0], STEPS).run["fidelity"]
    for each in (made.run["cache"], measured, sample(learning(model), STEPS).run["learning"]):
        assert each["warning"] and "test_learning) keeps state for one" in each["message"]


@pytest.mark.older_comfyui
def test_beside_an_unknown_cache_it_claims_no_fidelity_and_says_why(settled):
    def every_other(apply, call):
        """As Spectrum for Wan does, it answers some calls from the ones before."""
        is_real = len(answers) % 2 == 0
        answers.append(
            apply(call["input"], call["timestep"], **call["c"]) if is_real else answers[-1]
        )
        return answers[-1].clone()

    model, answers, before = settled.clone(), [], stored(settled)
    model.set_model_unet_function_wrapper(every_other)
    found = report(sped_up(model))
    assert "another node skips part of the model's work" in found["warnings"][-1]
    assert found["estimate"] is None and stored(settled).recent == before.recent
    assert "than without Speed Up" not in found["message"]


def test_runs_that_start_over_are_not_paid_for_again_and_again(settled):
    reports = queues(sped_up(roughened(settled, "3")), 10, first_seed=0)
    assert cost(reports[0]) > 1 and sum(cost(each) - 1 for each in reports) < 1
