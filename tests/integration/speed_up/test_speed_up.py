"""Speed Up learns by itself, settles, follows the user's day, and travels."""

import base64
import json
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import comfy.sample
import comfy.samplers
import comfy.sd
import pytest
import torch
from comfy_extras.nodes_model_advanced import ModelSamplingFlux
from comfy_extras.nodes_slg import SkipLayerGuidanceDiT

from slipstream.cache_backends.speed_up.choosing import with_rounding, without_rounding
from slipstream.harness.benchmarks.fidelity import speed_up as benchmark
from slipstream.harness.benchmarks.fidelity.roughness import roughened
from slipstream.harness.benchmarks.fidelity.subjects import Setting, subject
from slipstream.harness.benchmarks.sampling import random_text
from slipstream.harness.demo import architectures
from slipstream.harness.demo.standins.loaders import Autoencoder
from slipstream.nodes.measure_fidelity import MeasureFidelity
from slipstream.nodes.speed_up import SpeedUp
from slipstream.runtime.methods.speed_up import plans, store
from slipstream.runtime.methods.speed_up.identity import are_alike, weights_of
from slipstream.runtime.reporting import journal
from support import patches
from support.graphs import SAMPLES
from support.models import auto_cache, empty_latent, fresh_model, sample, shared_model
from support.zoo import job_for, specimen_model

pytestmark = pytest.mark.usefixtures("profiles")
VAE, STEPS = Autoencoder("flux"), 16


def sped_up(model, fidelity=25, plan="", vae=VAE):
    return SpeedUp.execute(model, vae, fidelity, plan)[0]


def report(model, steps=STEPS, **job):
    return sample(model, steps, **job).run["cache"]


def settle(model, steps=STEPS, **job):
    return [report(model, steps, seed=100 + queue, **job) for queue in range(3)]


@pytest.fixture(scope="module")
def learned_once():
    return {}


@pytest.fixture
def settled(profiles, learned_once):
    """Gives a model whose job is settled. Learning runs once, and its file is copied."""
    model, folder = shared_model("flux"), profiles / "speed_up"
    if not learned_once:
        settle(sped_up(model))
        learned_once.update({path.name: path.read_bytes() for path in folder.glob("*.json")})
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in learned_once.items():
        (folder / name).write_bytes(content)
    return model


def test_it_learns_unasked_on_plain_pictures_and_then_settles(flux, profiles):
    model = sped_up(flux)
    for queue in (1, 2, 3):
        plain, ours = sample(flux, STEPS, seed=queue), sample(model, STEPS, seed=queue)
        assert ours.equals(plain) and plain.blocks < ours.blocks <= 1.5 * plain.blocks
        assert f"learning, {queue} of about 3" in ours.message and "Warning" not in ours.message
    (path,) = (profiles / "speed_up").glob("*.json")
    stored, first = path.read_bytes(), sample(model, STEPS)
    assert first.blocks < 0.6 * plain.blocks and first.run["cache"]["state"] == "settled"
    assert first.run["cache"]["evaluations"] == STEPS - len(first.reused_steps)
    sample(model, STEPS, seed=9)
    assert sample(sped_up(flux), STEPS).equals(first) and path.read_bytes() == stored


def test_the_same_picture_again_teaches_nothing_and_costs_nothing():
    model = sped_up(shared_model("flux"))
    _, again = report(model), report(model)
    assert "Change the seed" in again["message"] and again["extra_evaluations"] == 0


def test_another_fidelity_needs_no_learning_and_the_estimate_is_on_measure_fidelitys_scale(settled):
    runs = [
        sample(MeasureFidelity.execute(sped_up(settled, fidelity), VAE)[0], STEPS).run
        for fidelity in (15, 25, 35)
    ]
    assert {run["cache"]["state"] for run in runs} == {"settled"}
    assert runs[0]["cache"]["evaluations"] < runs[2]["cache"]["evaluations"] < STEPS
    for fidelity, run in zip((15, 25, 35), runs, strict=True):
        assert run["fidelity"]["psnr"] > fidelity
        assert run["cache"]["estimate"] == pytest.approx(run["fidelity"]["psnr"], abs=6)


@pytest.mark.parametrize("decibels", [20, 45, 60, 75])
def test_the_two_scales_agree_with_real_rounding(decibels):
    values = patches.seeded(10**6).double() * 20
    error = patches.seeded(10**6, seed=6) * 255 * 10 ** (-decibels / 20)
    rounded = 10 * (255**2 / ((values + error).floor() - values.floor()).square().mean()).log10()
    assert with_rounding(decibels) == pytest.approx(float(rounded), abs=0.6)
    assert without_rounding(with_rounding(decibels)) == pytest.approx(decibels)


def test_a_new_prompt_size_lora_or_shift_keeps_what_was_learned(settled):
    shifted = ModelSamplingFlux().patch(settled, 1.15, 0.5, 768, 768)[0]
    for model, job in (
        (settled, {"positive": random_text(7, 11)}),
        (settled, {"latent": empty_latent(settled, 2, 12)}),
        (patches.lora(settled, 0.1), {}),
        (shifted, {}),
        (settled, {}),  # The LoRA was on the weights when this node ran.
    ):
        assert report(sped_up(model), **job)["state"] == "settled"


@pytest.mark.devices("cpu", "cuda")
def test_a_model_is_known_by_its_weights_and_not_by_its_file(settled, tmp_path):
    torch.manual_seed(0)
    network = architectures.flux(double=2, single=2)
    architectures.save(network, tmp_path / "renamed.safetensors", torch.float8_e4m3fn)
    twin = comfy.sd.load_diffusion_model(str(tmp_path / "renamed.safetensors"))
    assert report(sped_up(twin))["state"] == "settled"
    other_expert = fresh_model("flux", seed=1)
    assert "learning, 1 of about 3" in report(sped_up(other_expert))["message"]
    merged = patches.lora(fresh_model("flux"), 30)
    before = weights_of(merged)
    sample(merged, 1)
    assert weights_of(merged) == before and not are_alike(before, weights_of(other_expert))


@pytest.mark.parametrize(
    "job",
    [{"steps": 20}, {"denoise": 0.5}, {"cfg": 3.0}, {"sampler": "heun", "steps": 10}],
    ids=str,
)
def test_other_settings_cost_one_learning_queue(settled, job):
    model = sped_up(settled, 15)
    first, second = report(model, seed=1, **job), report(model, seed=2, **job)
    assert "learning, 1 of about 1" in first["message"]
    assert first["extra_evaluations"] <= first["plain_evaluations"] / 2
    assert second["state"] == "settled" and second["evaluations"] < second["plain_evaluations"]
    assert report(model)["state"] == "settled"


def test_60_db_on_four_steps_settles_on_the_plain_run():
    plain, model = shared_model("flux"), sped_up(shared_model("flux"), 60)
    assert all(each["extra_evaluations"] <= 2 for each in settle(model, 4))
    ours, expected = sample(model, 4), sample(plain, 4)
    assert ours.equals(expected) and ours.blocks == expected.blocks
    assert "settled on the plain run, since nothing faster keeps 60 dB" in ours.message


def test_with_a_sampler_that_adds_noise_it_measures_holding():
    plain, job = shared_model("flux"), {"sampler": "euler_ancestral"}
    settle(model := sped_up(plain, 15), **job)
    run = sample(MeasureFidelity.execute(model, VAE)[0], STEPS, **job).run
    assert (run["cache"]["used"], run["calls_reused"] > 0) == ("default", True)
    assert run["cache"]["estimate"] == pytest.approx(run["fidelity"]["psnr"], abs=4)


def test_a_sampler_that_cannot_be_forecast_gets_the_plain_picture_and_a_warning():
    model, job = shared_model("flux"), {"sampler": "dpm_adaptive"}
    result = sample(sped_up(model), 4, **job)
    assert result.equals(sample(model, 4, **job)) and result.run["cache"]["warning"]


def test_a_mask_does_not_inflate_the_curve(settled, profiles):
    whole = report(sped_up(settled))["expected"]
    shutil.rmtree(profiles)
    mask = torch.zeros(1, 1, 24, 24)
    mask[..., :8, :8] = 1
    masked = settle(sped_up(settled), latent=empty_latent(settled, side=24), noise_mask=mask)[-1]
    pairs = [
        (a["psnr"], b["psnr"])
        for a in masked["expected"]
        for b in whole
        if a["evaluations"] == b["evaluations"]
    ]
    assert pairs and sum(a - b for a, b in pairs) / len(pairs) < 4  # Uncorrected, it is 9.5 dB.


def test_a_hard_picture_gets_more_evaluations_and_a_strange_one_a_warning(settled):
    usual = report(sped_up(settled, 40))
    hard = report(sped_up(roughened(settled, "0.1"), 40))
    assert hard["evaluations"] > usual["evaluations"] and not usual["warning"]
    strange = report(sped_up(roughened(settled, "1"), 40))
    assert "unlike anything learned" in strange["message"] and strange["warning"]


def test_a_patch_that_starts_in_mid_run_is_counted_and_stays_within_the_cost():
    guided = SkipLayerGuidanceDiT.execute(shared_model("flux"), 0.3, 0.1, 0.5, "1", "0", 0.0)[0]
    plain = sample(guided, 20)
    *learning, fast = (sample(sped_up(guided), 20, seed=seed) for seed in range(4))
    assert all(each.run["cache"]["extra_evaluations"] <= 10 for each in learning)
    assert all(each.blocks <= 1.5 * plain.blocks for each in learning)
    assert fast.blocks == fast.run["blocks_run"] < 0.5 * plain.blocks


def test_a_prompt_on_a_short_range_is_never_skipped():
    def job(strength):
        extra = random_text(3, start_percent=0.3, end_percent=0.6, strength=strength)
        return {"positive": random_text(1) + extra}

    settle(model := sped_up(shared_model("flux"), 15), **job(1))
    weak, strong = (sample(model, STEPS, **job(strength)) for strength in (1, 10))
    assert weak.reused_steps and not weak.equals(strong)


def test_an_empty_mask_teaches_nothing(settled):
    found = report(sped_up(settled), 20, noise_mask=torch.zeros(1, 1, 8, 8))
    assert "learned nothing, because the mask" in found["message"]
    assert report(sped_up(settled), 20)["state"] == "learning"


def test_a_sampler_is_another_job_once_it_adds_noise():
    model, latent = sped_up(shared_model("flux")), empty_latent(shared_model("flux"))
    sigmas = torch.linspace(1, 0, 9)
    for seed, eta in enumerate((0, 0, 0, 1)):
        sampler = comfy.samplers.ksampler("euler_ancestral", {"eta": eta})
        noise, texts = comfy.sample.prepare_noise(latent, seed), (random_text(1), random_text(2))
        with torch.inference_mode():
            comfy.sample.sample_custom(model, noise, 1, sampler, sigmas, *texts, latent, seed=seed)
    assert "learning, 1 of about 1" in journal.current_runs()[-1]["cache"]["message"]


def test_a_carried_plan_gives_way_when_a_second_sampler_needs_room(settled, monkeypatch):
    alone = report(sped_up(settled, 40))
    monkeypatch.setattr(
        "slipstream.runtime.methods.speed_up.method._samplers_in_chain", lambda _: 8
    )
    shared = report(sped_up(settled, 40, alone["plan"].replace(plans.PINNED, plans.CARRIED)))
    assert shared["evaluations"] > alone["evaluations"]


def test_sound_is_held_to_it_and_few_frames_are_decoded():
    model, job, frames = specimen_model("LTX-2"), job_for("LTX-2"), []
    video, audio = job["latent"].unbind()
    job["latent"] = type(job["latent"])((video[:, :, :1].repeat(1, 1, 7, 1, 1), audio))

    def decode(latent):
        frames.append(latent.shape[2])
        return torch.zeros(1, 3, 8, 8, 3)  # So the video is always perfect.

    points = report(sped_up(model, vae=SimpleNamespace(decode=decode)), 8, **job)["expected"]
    assert set(frames) == {3} and points and points[-1]["psnr"] < 50


def test_two_samplers_keep_the_promise_on_the_final_video():
    setting = Setting("demo-wan", "simple", "euler", 16, 7)
    result = benchmark.measure(benchmark.Job(setting, 25, switch=8), pictures=3, first_queues=3)
    assert not result.misses and result.speedup > 1.1
    assert "2 samplers" in result.later[0].reports[0]["message"]


@pytest.mark.thorough
@pytest.mark.parametrize("row", [2, 3, 4])
def test_the_promise_and_the_speeds_on_the_demo_models(row):
    result = benchmark.measure(job := benchmark.standard_jobs(7)[row])
    assert len(result.misses) <= len(result.later) / 10 and result.speedup >= job.least_speedup


@pytest.mark.parametrize("prefix", [plans.PINNED, plans.CARRIED])
def test_a_plan_gives_the_same_picture_with_an_empty_store(settled, profiles, prefix):
    first = sample(sped_up(settled), STEPS)
    plan = first.run["cache"]["plan"].replace(plans.PINNED, prefix)
    shutil.rmtree(profiles)
    again = sample(sped_up(settled, plan=plan), STEPS)
    assert again.equals(first) and again.blocks == first.blocks and not profiles.exists()
    assert len(plan) < 6000
    if prefix == plans.CARRIED:
        assert report(sped_up(settled, 40, plan))["state"] == "settled"
        assert report(sped_up(settled, plan=plan), 20)["state"] == "learning"


def test_a_plan_from_learning_holds_for_its_own_picture_only():
    model = shared_model("flux")
    plan = report(sped_up(model))["plan"].replace(plans.PINNED, plans.CARRIED)
    same, other = (report(sped_up(model, plan=plan), seed=seed) for seed in (0, 1))
    assert (same["state"], same["used"], same["extra_evaluations"]) == ("carried", "plain", 0)
    assert "learning, 2 of" in other["message"]


def test_a_pin_that_does_not_fit_is_an_error(settled):
    pin = report(sped_up(settled))["plan"]
    for model, job, cause in (
        (sped_up(settled, 30, pin), {}, "a fidelity of 25"),
        (sped_up(settled, 25, pin), {"steps": 30}, "at 16 steps, and this is 30"),
        (sped_up(settled, 25, pin), {"sampler": "lms"}, "with euler"),
        (sped_up(shared_model("flux", seed=1), 25, pin), {}, "another model"),
    ):
        with pytest.raises(ValueError, match=f"pinned plan does not fit.*{cause}"):
            report(model, **job)


def packed(content):
    return plans.PINNED + base64.b64encode(zlib.compress(content)).decode()


def test_a_plan_is_checked_as_untrusted_data(settled):
    pin = report(sped_up(settled))["plan"]
    text = zlib.decompress(base64.b64decode(pin.removeprefix(plans.PINNED)))

    def changed(**fields):
        content = json.loads(text)
        content["stages"][0] |= fields
        return packed(json.dumps(content).encode())

    assert sped_up(settled, plan=f" {pin[:70]}\r\n{pin[70:]}\n")
    for plan, cause in (
        ("<script>", "starts with neither"),
        (pin[:-200], "cut short"),
        (packed(b" " * 10**8), "too large"),
        (packed(text.replace(b'"version":1', b'"version":2')), "newer Slipstream"),
        (changed(evaluations=10**9), "not those of a faster run"),
        (changed(weights=[1]), "weights"),
        (changed(target=float("nan")), "target"),
    ):
        with pytest.raises(ValueError, match=f"cannot read its plan input .*{cause}"):
            sped_up(settled, plan=plan)


def test_the_store_is_bounded_forgets_and_loses_nothing_to_two_writers(
    settled, profiles, monkeypatch
):
    weights = weights_of(settled)
    (lesson,) = store.lessons_of(weights, [])

    def add(steps):
        job = replace(lesson.conditions, steps=steps)
        store.update(weights, lambda known: [*known, type(lesson)(conditions=job)])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add, range(1, 13)))
    assert len(store.lessons_of(weights, [])) == 13
    list(map(add, range(1, 9)))
    assert len(store.lessons_of(weights, [])) == store.MOST_LESSONS
    monkeypatch.setattr(store, "MOST_MODELS", 2)
    others = [tuple((patches.seeded(256, seed=i) * 20).int().tolist()) for i in range(3)]
    for other in others:
        store.update(other, lambda _: [lesson])
    assert len(list(profiles.glob("speed_up/*.json"))) == 2
    store.forget(others[-1])
    assert [len(store.lessons_of(each, [])) for each in others] == [0, 1, 0]


def test_a_damaged_store_is_named_and_left_and_costs_no_picture(settled, profiles):
    (path,) = profiles.glob("speed_up/*.json")
    path.write_text("{")
    result = sample(sped_up(settled), STEPS)
    assert result.equals(sample(settled, STEPS)) and path.read_text() == "{"
    assert f"{path.name} cannot be read" in result.message and result.run["cache"]["warning"]


def test_version_1_of_the_store_and_of_a_plan_still_open(profiles):
    job = subject("demo-flux").for_learning(0)
    settings = {"latent": job.latent, "positive": job.conditioning()}
    pinned = sample(
        sped_up(job.model, 25, (SAMPLES / "plan_v1.txt").read_text()), STEPS, **settings
    )
    (profiles / "speed_up").mkdir(parents=True)
    shutil.copy(SAMPLES / "speed_up_v1.json", profiles / "speed_up")
    stored = sample(sped_up(job.model), STEPS, **settings)
    assert (pinned.run["cache"]["state"], stored.run["cache"]["state"]) == ("pinned", "settled")
    assert pinned.reused_steps and stored.reused_steps
    assert pinned.error(sample(job.model, STEPS, **settings)) < 0.1


def test_it_replaces_an_earlier_cache_and_a_wrong_vae_costs_no_picture():
    model = shared_model("flux")
    result = sample(
        sped_up(auto_cache(model), vae=SimpleNamespace(decode=lambda x: x.view(7, -1))), STEPS
    )
    assert result.equals(sample(model, STEPS))
    assert "learned nothing" in result.message and "replaced the Auto Cache" in result.message
