"""Learning a profile, and sampling with it."""

import shutil

import comfy.samplers
import numpy as np
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_easycache import EasyCacheNode
from comfy_extras.nodes_model_advanced import ModelSamplingFlux

from slipstream.cache_backends.profiles import bands
from slipstream.cache_backends.profiles.recording import Recorder
from slipstream.harness.benchmarks.fidelity.roughness import roughened
from slipstream.harness.demo.sampling import random_text
from slipstream.harness.demo.standins.loaders import Autoencoder
from slipstream.nodes.learn_profile import LearnProfile
from slipstream.nodes.measure_fidelity import MeasureFidelity
from slipstream.runtime.methods.stores import profile_files
from support import patches
from support.diffusers_twins import demo_model
from support.models import auto_cache, empty_latent, learn, learning, sample, shared_model, teacache
from support.zoo import job_for, specimen_model

pytestmark = pytest.mark.usefixtures("profiles")
WITHOUT_NOISE = [
    *("euler", "heun", "heunpp2", "dpm_2", "lms", "dpm_fast", "dpmpp_2m", "ipndm", "ipndm_v"),
    *("deis", "res_multistep", "gradient_estimation", "exp_heun_2_x0", "ddim", "uni_pc"),
    *("uni_pc_bh2", "euler_cfg_pp", "dpmpp_2m_cfg_pp", "res_multistep_cfg_pp"),
]
ONE_OF_EACH_KIND = ("euler", "heun", "res_multistep", "uni_pc", "dpm_fast", "euler_cfg_pp")


def real_evaluations(result):
    return result.run["calls"] - result.run["calls_reused"]


def uses_the_profile(result):
    return "(profile 'p'" in result.message and not result.run["cache"]["warning"]


@pytest.mark.parametrize(
    "sampler",
    [
        pytest.param(name, marks=() if name in ONE_OF_EACH_KIND else pytest.mark.thorough)
        for name in WITHOUT_NOISE
        if name in comfy.samplers.SAMPLER_NAMES
    ],
)
def test_every_sampler_without_noise_is_learned_exactly_and_served(sampler):
    model, job = shared_model("flux"), {"sampler": sampler, "cfg": 1.5}
    plain, learned = sample(model, 10, seed=101, **job), learn(model, 10, **job)
    assert learned.equals(plain)
    report, per_evaluation = learned.run["learning"], plain.blocks / len(learned.calls)
    assert learned.blocks == plain.blocks + report["extra_evaluations"] * per_evaluation
    assert plain.blocks < learned.blocks <= 2 * plain.blocks
    plain, fast = sample(model, 10, **job), sample(auto_cache(model, 2, "p"), 10, **job)
    assert uses_the_profile(fast) and not fast.equals(sample(auto_cache(model, 2), 10, **job))
    assert real_evaluations(fast) == fast.run["calls"] // 2 == fast.blocks / per_evaluation
    assert fast.error(plain) < sample(model, 5, **job).error(plain)


@pytest.mark.parametrize("steps", [3, 4, 5, 7])
def test_trials_take_at_most_one_more_run(steps):
    for seed in range(2):
        run = sample(learning(shared_model("flux")), steps, seed=seed).run["learning"]
        assert 0 < run["extra_evaluations"] <= steps


def test_learning_gives_the_plain_picture_in_either_precision(model):
    learned, plain = learn(model, 6, queues=1, cfg=3), sample(model, 6, seed=100, cfg=3)
    assert learned.equals(plain) and learned.blocks > plain.blocks
    assert profile_files.read("p").entries[0].pictures == 1


@pytest.mark.older_comfyui
def test_a_figure_comes_only_from_a_picture_that_was_new(profiles):
    model = shared_model("flux")
    first = learn(model, 12, queues=1).run["learning"]
    assert (first["pictures"], first["expected"], first["more_runs_help"]) == (1, [], True)
    again = learn(model, 12, queues=1).run["learning"]
    assert (again["pictures"], again["expected"], again["extra_evaluations"]) == (1, [], 0)
    assert "Change the seed" in again["message"]
    shutil.copy(profiles / "p.json", profiles / "first.json")
    vae = Autoencoder("flux")
    second = sample(LearnProfile.execute(model, "p", vae)[0], 12, seed=5).run["learning"]
    assert second["pictures"] == 2 and "had not learned from" in second["message"]
    assert second["expected"]
    for score in (each for each in profile_files.read("p").scores if each.kind == "profile"):
        fast = auto_cache(model, 12 / score.evaluations, "first")
        psnr = sample(MeasureFidelity.execute(fast, vae)[0], 12, seed=5).run["fidelity"]["psnr"]
        assert score.decibels[0] == pytest.approx(psnr, abs=0.1)


def test_it_says_when_more_runs_add_little():
    model = shared_model("flux")
    assert learn(model, 8, queues=2).run["learning"]["more_runs_help"]
    assert "More will add little" in learn(model, 8, queues=10).run["learning"]["message"]


@pytest.mark.parametrize(
    ("steps", "speedup", "real"), [(8, 2, 4), (4, 2, 2), (20, 5, 4), (4, 9, 2)]
)
def test_the_floor_of_six_evaluations_goes(steps, speedup, real):
    model = shared_model("wan")
    learn(model, steps)
    fast = sample(auto_cache(model, speedup, "p"), steps)
    assert real_evaluations(fast) == real
    assert ("held back" in fast.message) == (speedup == 9)


def test_applying_changes_nothing_and_repeats(profiles):
    model = shared_model("wan")
    learn(model, 12)
    stored = (profiles / "p.json").read_bytes()
    patched = auto_cache(model, 3, "p")
    first = sample(patched, 12)
    assert uses_the_profile(first) and not first.equals(sample(auto_cache(model, 3), 12))
    assert first.equals(sample(patched, 12))
    assert first.equals(sample(auto_cache(model, 3, " p.json "), 12))
    assert (profiles / "p.json").read_bytes() == stored


@pytest.mark.parametrize("cache_is_first", [True, False])
def test_a_cache_is_off_while_it_learns(cache_is_first):
    model = shared_model("wan")
    both = learning(teacache(model)) if cache_is_first else teacache(learning(model))
    result = sample(both, 8)
    assert result.equals(sample(model, 8))
    assert "cache on this model is off" in result.run["learning"]["message"]


def test_a_later_easycache_stops_learning_and_an_earlier_one_is_removed(profiles):
    def easycache(model):
        return EasyCacheNode.execute(model, 5.0, 0.1, 0.9, False)[0]

    model = shared_model("wan")
    assert "put EasyCache" in sample(easycache(learning(model)), 8).run["learning"]["message"]
    assert not (profiles / "p.json").exists()
    assert sample(learning(easycache(model)), 8).equals(sample(model, 8))


def test_one_profile_serves_both_experts():
    high, low = shared_model("wan22_i2v", seed=1), shared_model("wan22_i2v", seed=2)

    def two_stages(patch, seed, half=8):
        first = sample(patch(high), 2 * half, seed=seed, last_step=half)
        return first, sample(
            patch(low), 2 * half, first.latent, start_step=half, disable_noise=True
        )

    for seed in (1, 2):
        two_stages(learning, seed)
    fast, plain = two_stages(lambda m: auto_cache(m, 2, "p"), 0), two_stages(lambda m: m, 0)
    assert all(uses_the_profile(stage) and real_evaluations(stage) == 4 for stage in fast)
    assert fast[1].error(plain[1]) < 0.5 * two_stages(lambda m: m, 0, 4)[1].error(plain[1])


@pytest.mark.parametrize(("pixels", "steps"), [(256, 20), (1280, 20), (1024, 18), (1024, 24)])
@pytest.mark.slow
def test_a_nearby_schedule_is_served(pixels, steps):
    model, job = demo_model("flux"), {"latent": torch.zeros(4, 16, 12, 12)}
    learn(model, 20, **job)
    (near,) = ModelSamplingFlux().patch(model, 1.15, 0.5, pixels, pixels)
    plain, fast = sample(near, steps, **job), sample(auto_cache(near, 3, "p"), steps, **job)
    assert uses_the_profile(fast)
    assert fast.error(plain) < sample(auto_cache(near, 3), steps, **job).error(plain)


@pytest.mark.parametrize(
    "job", [{"sampler": "dpmpp_2m"}, {"denoise": 0.6}, {"denoise": 0.3}, {"steps": 12}], ids=str
)
@pytest.mark.slow
def test_a_profile_is_carried_to_another_sampler_a_lower_denoise_and_fewer_steps(job):
    model, latent = demo_model("flux"), torch.zeros(4, 16, 12, 12)
    learn(model, 20, latent=latent)
    job = {
        "steps": 20,
        "latent": sample(model, 6, latent).latent if "denoise" in job else latent,
    } | job
    plain, ours, default = (
        sample(each, seed=1, **job)
        for each in (model, *(auto_cache(model, job["steps"] / 6, name) for name in ("p", "")))
    )
    assert not ours.equals(default)
    assert uses_the_profile(ours) and ours.error(plain) < 1.12 * default.error(plain)  # 1 dB


def test_a_profile_of_a_low_denoise_does_not_serve_a_high_one():
    learn(shared_model("wan"), 14, queues=1, denoise=0.3)
    assert (
        "this denoise or start_at_step gives 100%"
        in sample(auto_cache(shared_model("wan"), 2, "p"), 14).message
    )


@pytest.mark.parametrize(
    ("kind", "name", "job", "cause"),
    [
        ("wan", "other", {}, "there is no other.json in models/slipstream"),
        ("wan", "pp", {}, "The nearest name is 'p'"),
        ("flux", "p", {}, "on another model"),
        ("wan", "p", {"sampler": "euler_cfg_pp"}, "with euler, and this is euler_cfg_pp"),
        ("wan", "p", {"scheduler": "karras"}, "89% noise halfway, and this scheduler"),
        ("wan", "p", {"steps": 20}, "learned at 14 steps, and this is 20"),
        ("wan", "p", {"cfg": 4.0}, "at cfg 1.0, and this is 4.0"),
        ("wan", "p", {"sampler": "euler_ancestral"}, "no earlier step can foretell"),
    ],
)
def test_where_it_does_not_fit_the_default_policy_runs_and_says_why(kind, name, job, cause):
    learn(shared_model("wan"), 14, queues=1)
    ours, default = (
        sample(auto_cache(shared_model(kind), 2, n), **{"steps": 14} | job) for n in (name, "")
    )
    assert ours.equals(default)
    assert ours.run["calls_reused"] or job.get("sampler") == "euler_cfg_pp"
    assert cause in ours.message
    assert ours.run["cache"]["warning"]


def test_a_sampler_that_adds_noise_is_not_learned(profiles):
    model, job = shared_model("wan"), {"sampler": "euler_ancestral"}
    result = learn(model, 8, queues=1, **job)
    assert result.equals(sample(model, 8, seed=100, **job))
    assert "adds fresh noise" in result.run["learning"]["message"]
    assert not profiles.exists()


def wavering(model):
    def waver(apply, call):
        denoised = apply(call["input"], call["timestep"], **call["c"])
        return denoised + torch.sin(9 * call["timestep"][0]) * patches.seeded(*denoised.shape).to(
            denoised
        )

    model = model.clone()
    model.set_model_unet_function_wrapper(waver)
    return model


def cfg_drops(model):
    def drop(executor, x, sigma, *args):
        guider = executor.class_obj
        cfg, guider.cfg = guider.cfg, guider.cfg if float(sigma[0]) > 0.8 else 1.0
        try:
            return executor(x, sigma, *args)
        finally:
            guider.cfg = cfg

    return patches.wrapped(model, drop, WrappersMP.PREDICT_NOISE)


@pytest.mark.parametrize(("patch", "cause"), [(wavering, "missed by"), (cfg_drops, "unlike in")])
def test_it_leaves_the_profile_in_mid_run_unless_that_was_learned(patch, cause):
    model, job = shared_model("wan"), {"cfg": 4.0}
    learn(model, 24, **job)
    plain, fast = (
        sample(patch(model), 24, **job),
        sample(auto_cache(patch(model), 3, "p"), 24, **job),
    )
    assert "left the profile" in fast.message and cause in fast.message
    assert fast.error(plain) < sample(patch(model), real_evaluations(fast), **job).error(plain)
    learn(patch(model), 24, "changed", **job)
    fast = sample(auto_cache(patch(model), 3, "changed"), 24, **job)
    assert (real_evaluations(fast), fast.run["cache"]["warning"]) == (8, False)
    assert fast.error(plain) < 0.5 * sample(patch(model), 8, **job).error(plain)


@pytest.mark.parametrize("softness", [0, 0.3])
@pytest.mark.second_device
def test_inpainting_and_img2img(softness):
    model, image = demo_model("flux"), patches.seeded(2, 16, 12, 12) * 0.3
    mask = torch.zeros(2, 1, 12, 12)
    mask[..., 3:], mask[..., 3] = 1, 1 - softness
    job = {"latent": image, "noise_mask": mask, "denoise": 0.8}
    assert learn(model, 16, queues=3, **job).equals(sample(model, 16, seed=102, **job))
    plain, fast = sample(model, 16, **job), sample(auto_cache(model, 3, "p"), 16, **job)
    assert uses_the_profile(fast)
    torch.testing.assert_close(fast.latent[..., :3], plain.latent[..., :3], rtol=0, atol=1e-4)
    assert fast.error(plain) < 0.5 * sample(model, 5, **job).error(plain)


def test_packed_audio_and_video_each_have_their_own_mix(profiles):
    model, job = specimen_model("LTX-2"), job_for("LTX-2")
    assert learn(model, 12, **job).equals(sample(model, 12, seed=101, **job))
    assert '"bands":4' in (profiles / "p.json").read_text()
    plain, fast = sample(model, 12, **job), sample(auto_cache(model, 3, "p"), 12, **job)
    assert uses_the_profile(fast)
    assert fast.error(plain) < 0.5 * sample(model, 4, **job).error(plain)


def test_a_prompts_range_is_learned():
    model = shared_model("flux")
    halves = random_text(1, end_percent=0.4) + random_text(3, start_percent=0.4001)
    learn(model, 16, positive=halves)
    plain, fast = (sample(m, 16, positive=halves) for m in (model, auto_cache(model, 2, "p")))
    assert uses_the_profile(fast)
    assert fast.error(plain) < 0.5 * sample(model, 8, positive=halves).error(plain)
    assert "other ranges" in sample(auto_cache(model, 2, "p"), 16).message


def test_learning_keeps_only_a_sample_of_each_step(monkeypatch):
    monkeypatch.setattr(bands, "SAMPLE_SIZE", 2000)
    model, held, statistics = shared_model("wan"), [], Recorder.statistics

    def watch(self, *args):
        held.extend(t for kept in self.samples for t in (*kept.latent, *kept.velocity))
        return statistics(self, *args)

    monkeypatch.setattr(Recorder, "statistics", watch)
    latent = empty_latent(model, side=32)
    learn(model, 12, latent=latent)
    assert {t.device.type for t in held} == {"cpu"}
    # One array has an evaluation's latent and its velocity, each with its detail and 32 means.
    assert max(t.untyped_storage().nbytes() for t in held) / 2 == 2032 * 4 < latent.nbytes / 10
    plain, fast = sample(model, 12, latent), sample(auto_cache(model, 3, "p"), 12, latent)
    assert uses_the_profile(fast)
    assert fast.error(plain) < 0.5 * sample(model, 4, latent).error(plain)


def test_a_rough_models_noise_is_learned_apart_from_its_gain():
    def learned(roughness):
        learn(roughened(shared_model("flux"), roughness), 16, roughness, queues=1)
        entry = profile_files.read(roughness).entries[0].entry()
        return entry.statistics.roughness[0] ** 0.5, entry.statistics.gains(np.ones(16))[1][
            0
        ].mean()

    (smooth, spread), (rough, rough_spread) = learned("0"), learned("0.1")
    assert smooth < 0.002 and rough == pytest.approx(0.1, rel=0.2)
    assert rough_spread < spread + 10


def test_a_profile_that_lost_to_the_default_policy_in_its_trials_is_not_used():
    model = shared_model("flux")
    learn(model, 18)
    learned = profile_files.read("p")
    own = next(score for score in learned.scores if score.kind == "profile")
    for name, lead in (("won", 8), ("lost", -8)):
        scores = tuple(
            own.model_copy(
                update={"kind": kind, "evaluations": 6, "picture": str(n), "decibels": (db,)}
            )
            for kind, db in (("profile", 40.0 + lead), ("default", 40.0))
            for n in range(4)
        )
        profile_files.update(name, lambda _, s=scores: learned.model_copy(update={"scores": s}))
    won, lost, default = (sample(auto_cache(model, 3, name), 18) for name in ("won", "lost", ""))
    assert lost.equals(default) and not won.equals(default)
    assert "8 dB worse on the same pictures. Learn from more" in lost.message
