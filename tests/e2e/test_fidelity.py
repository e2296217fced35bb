"""Auto Cache's fidelity: its targets on real weights, and a seeded slice of the benchmark."""

from dataclasses import replace

import comfy.samplers
import numpy as np
import pytest
import torch
from comfy_extras.nodes_easycache import EasyCacheNode

from slipstream.harness.benchmarks.fidelity.cells import measure, sampled
from slipstream.harness.benchmarks.fidelity.grid import Axes
from slipstream.harness.benchmarks.fidelity.same_fidelity import holding
from slipstream.harness.benchmarks.fidelity.subjects import HELD_OUT, Setting, subject
from slipstream.harness.cli import run_command
from slipstream.harness.demo.standins import words
from slipstream.harness.demo.standins.loaders import with_input_copy
from support import patches
from support.diffusers_twins import conditioning, demo_model
from support.models import auto_cache, sample, timed

PROMPTS = ["red ball grass", "blue box sand", "white ring slate", "yellow pyramid water"]
SEED = 7  # no constant was chosen on it
SMALL_HELD_OUT, LARGE_HELD_OUT = HELD_OUT[:2], HELD_OUT[2:]
MANY_STEPS = (20, 24, 30, 40, 50)
CFG_PP = [name for name in comfy.samplers.SAMPLER_NAMES if name.endswith("_cfg_pp")]
DETERMINISTIC = [
    *("euler", "heun", "heunpp2", "dpm_2", "lms", "dpm_fast", "dpmpp_2m", "ipndm", "ipndm_v"),
    *("deis", "res_multistep", "gradient_estimation", "exp_heun_2_x0", "ddim", "uni_pc"),
    "uni_pc_bh2",
]
FIRST_GAP = "36 dB at 2x: at 32 px the first gap is long, and the answer at sigma 157 is noisy"


@pytest.mark.usefixtures("pretrained")
@pytest.mark.parametrize(
    ("model", "sampler", "steps", "targets"),
    [
        pytest.param(
            "large-flow", "euler", 28, {2: 53, 2.8: 42, 4: 33}, marks=pytest.mark.thorough
        ),
        pytest.param(
            "cifar10-flow", "euler", 28, {2: 45, 3: 37, 4: 31}, marks=pytest.mark.thorough
        ),
        pytest.param(
            *("cifar10-eps", "euler", 28, {2: 46, 3: 36, 4: 27}),
            marks=[pytest.mark.thorough, pytest.mark.xfail(strict=True, reason=FIRST_GAP)],
        ),
        pytest.param("large-eps", "euler", 28, {2: 46, 3: 36, 4: 27}, marks=pytest.mark.thorough),
        pytest.param("cifar10-flow", "res_multistep", 20, {2: 35.5}, marks=pytest.mark.thorough),
    ],
)
def test_the_targets_on_real_weights(model, sampler, steps, targets):
    setting, patcher = Setting(model, "simple", sampler, steps, SEED), subject(model).model
    plain = sampled(setting, patcher)
    for speedup, least in targets.items():
        score = sampled(setting, auto_cache(patcher, speedup)).against(plain)
        assert score.work_ratio >= speedup
        assert score.psnr >= least


@pytest.mark.usefixtures("pretrained")
@pytest.mark.parametrize(
    "model",
    [
        "large-flow",
        pytest.param(
            "cifar10-flow",
            marks=pytest.mark.xfail(strict=True, reason="at 32 px it is 2.2 dB under fewer steps"),
        ),
    ],
)
@pytest.mark.thorough
def test_six_of_eight_steps_on_real_weights(model):
    setting = Setting(model, "simple", "res_multistep", 8, SEED)
    (cell,) = measure(setting, [8 / 6], with_easycache=False)
    assert cell.auto_cache.work_ratio == 8 / 6 and cell.margin >= 0


@pytest.mark.parametrize(
    "setting",
    [
        *Axes.chosen(SMALL_HELD_OUT, samplers=DETERMINISTIC, steps=MANY_STEPS).draw(9, SEED),
        Setting("mixture-b-flow", "simple", "uni_pc", 300, SEED),
        Setting("demo-flux", "normal", "euler", 20, SEED),
        Setting("mixture-b-eps", "karras", "euler", 20, 12),
        Setting("demo-flux", "simple", "res_multistep", 8, SEED),
        Setting("demo-flux", "simple", "dpmpp_2m", 20, SEED),
        Setting("demo-flux", "simple", "res_multistep", 24, SEED, "0.1"),
        Setting("mixture-b-flow", "simple", "res_multistep", 12, SEED, "bf16"),
        Setting("demo-flux", "kl_optimal", "dpmpp_2m", 20, SEED),
    ],
    ids=str,
)
def test_no_worse_than_fewer_steps(setting):
    for cell in measure(setting, (2, 3, 4), with_easycache=False):
        assert not cell.adds_noise
        assert cell.auto_cache.work_ratio >= min(cell.speedup, max(8 / 6, setting.steps / 8))
        assert cell.margin >= -1


@pytest.mark.parametrize(
    "setting", Axes.chosen(LARGE_HELD_OUT, samplers=DETERMINISTIC).draw(4, SEED), ids=str
)
def test_no_cell_of_a_large_model_is_3_db_under_fewer_steps(setting):
    for cell in measure(setting, (2, 3), with_easycache=False):
        assert cell.margin >= -3
        assert cell.auto_cache.work_ratio > 1 or setting.steps < 8


def test_it_needs_less_work_than_every_rival_on_a_large_picture(capsys):
    assert run_command(["benchmark", "--rivals", "--model", "large-b-flow", "--cpu"]) == 0
    rows = [line.split("|")[2:5] for line in capsys.readouterr().out.splitlines()[2:-2]]
    assert sum("published steps" in name for name, *_ in rows) == 3
    assert len(rows) == 8 and min(float(row[2].strip(" x")) for row in rows) > 1.4


@pytest.mark.parametrize(
    "setting",
    [
        Setting("mixture-b-eps", "karras", "dpmpp_2m", 12, 14, "0.1"),
        pytest.param(
            Setting("mixture-b-flow", "kl_optimal", "res_multistep_ancestral", 24, 14, "0.03"),
            marks=pytest.mark.xfail(strict=True, reason="held answers are 5.7 dB under here"),
        ),
    ],
    ids=str,
)
def test_no_cell_is_5_db_under_fewer_steps(setting):
    (cell,) = measure(setting, [3], with_easycache=False)
    assert cell.margin >= -5


@pytest.mark.parametrize(
    "setting",
    [
        Setting("mixture-b-flow", "linear_quadratic", "res_multistep_cfg_pp", 40, 12),
        *(Setting("mixture-b-eps", "simple", name, 20, SEED) for name in CFG_PP),
    ],
    ids=str,
)
def test_a_cfg_pp_sampler_at_cfg_3_gets_the_plain_picture_and_the_cause(setting):
    ours, plain = (sampled(setting, each(setting.subject.model)) for each in (auto_cache, timed))
    assert ours.pictures.equal(plain.pictures) and "at cfg 3 would magnify" in ours.message


@pytest.mark.parametrize(
    "name", [n for n in comfy.samplers.SAMPLER_NAMES if n not in ("dpm_adaptive", *CFG_PP)]
)
def test_every_core_sampler_is_judged_rightly_and_beats_fewer_steps(name):
    setting = Setting("mixture-b-eps", "simple", name, 20, SEED)
    (cell,) = measure(setting, [2], with_easycache=False)
    assert cell.adds_noise == (name not in DETERMINISTIC)
    assert cell.auto_cache.work_ratio >= 1.5
    assert cell.margin >= -1


def test_the_benchmark_reports_rivals_the_worst_cell_and_noise_apart(capsys):
    flags = "--model mixture-b-flow --scheduler beta --steps 20 --speedup 2 --speedup 3 --cpu"
    samplers = ["--sampler", "euler", "--sampler", "euler_ancestral"]
    assert run_command(["benchmark", "--fidelity", *flags.split(), *samplers]) == 0
    cells, _, clean, _, noisy, _ = capsys.readouterr().out.split("\n\n")
    rows = [[field.strip() for field in line.split("|")] for line in cells.splitlines()[2:]]
    assert len(rows) == 4
    assert [float(row[3].split("(")[1].split("x")[0]) >= 2 for row in rows] == [True] * 4
    assert all(float(row[5].split("(")[1].split("x")[0]) > 1 for row in rows)  # EasyCache
    assert "held out" in clean
    assert min((row[6] for row in rows[:2]), key=float) in clean
    assert min((row[6] for row in rows[2:]), key=float) in noisy


def test_the_benchmark_names_an_unknown_model(capsys):
    assert run_command(["benchmark", "--fidelity", "--cpu", "--model", "flux"]) == 1
    assert "--model 'flux' is not one of: cifar10-flow" in capsys.readouterr().err


def test_another_seed_draws_other_settings_but_every_scheduler():
    first, second = (Axes.chosen(["demo-flux"]).draw(9, seed) for seed in (0, 1))
    assert [replace(setting, seed=0) for setting in second] != first
    assert {setting.scheduler for setting in second} == set(comfy.samplers.SCHEDULER_NAMES)


def rough(model, amount):
    def noisy(apply, call):
        x, sigma = call["input"], float(call["timestep"][0])
        noise = patches.seeded(*x.shape, seed=round(sigma * 1e5))
        return apply(x, call["timestep"], **call["c"]) + amount * sigma * noise

    model = model.clone()
    model.set_model_unet_function_wrapper(noisy)
    return model


def gain_over_holding(model, sampler, steps=14, copies=1):
    """In dB, as a mean over pictures."""
    text = torch.stack([words.embed(prompt) for prompt in PROMPTS * copies])
    job = {
        "latent": torch.zeros(len(text), 16, 12, 12),
        "positive": conditioning(text),
        "sampler": sampler,
        "seed": 7,
    }
    reference, ours = sample(model, steps, **job), sample(auto_cache(model), steps, **job)
    assert ours.run["calls_reused"] >= len(ours.calls) / 2
    real = np.linspace(0, len(ours.calls) - 1, len(ours.calls) - ours.run["calls_reused"]).round()
    held = sample(holding(model, real), steps, **job)
    errors = [(r.latent - reference.latent).square().flatten(1).mean(1) for r in (held, ours)]
    return float(10 * (errors[0] / errors[1]).log10().mean())


@pytest.mark.parametrize("sampler", DETERMINISTIC)
def test_never_worse_than_holding(sampler):
    assert gain_over_holding(demo_model("flux"), sampler) > 0


@pytest.mark.parametrize("sampler", ["euler", "uni_pc"])
@pytest.mark.parametrize("amount", [0.05, 0.2, 0.5])
def test_never_worse_than_holding_on_a_rough_model(sampler, amount):
    assert gain_over_holding(rough(demo_model("flux"), amount), sampler, 20, copies=2) > 0


def test_easycaches_skips_are_reported_where_no_block_can_be_seen():
    job, calls = subject("mixture-b-flow"), []
    model = EasyCacheNode.execute(with_input_copy(job.model), 0.6, 0.15, 0.95, False)[0]
    with job.model.model.diffusion_model.predictor.register_forward_hook(
        lambda *_: calls.append(1)
    ):
        run = sample(timed(model), 20, job.latent, positive=job.conditioning()).run
    assert run["calls"] - run["calls_reused"] == len(calls) < 20
