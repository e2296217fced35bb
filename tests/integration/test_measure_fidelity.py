import time
from types import SimpleNamespace

import comfy.cli_args
import comfy.hooks
import comfy.model_management
import numpy as np
import pytest
import torch
from comfy.model_management import InterruptProcessingException
from comfy.model_management import interrupt_current_processing as interrupt
from comfy.patcher_extension import CallbacksMP, WrappersMP
from comfy_execution.graph import DynamicPrompt
from comfy_extras.nodes_easycache import EasyCacheNode, LazyCacheNode
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from slipstream.cache_backends import similarity
from slipstream.harness.demo.sampling import random_text
from slipstream.harness.demo.standins.encoders import image_vae
from slipstream.harness.demo.standins.loaders import Autoencoder, with_input_copy
from slipstream.nodes.measure_fidelity import MeasureFidelity
from slipstream.runtime.methods.fidelity import method
from slipstream.runtime.reporting.graph import Graph
from slipstream.runtime.sampling.method import Method, MethodRun, Role
from slipstream.runtime.sampling.plan import with_method
from support import patches
from support.models import (
    auto_cache,
    cache_dit,
    fresh_model,
    learning,
    sample,
    shared_model,
    teacache,
)
from support.zoo import job_for, specimen_model

pytestmark = pytest.mark.older_comfyui
CACHES = {
    "auto": auto_cache,
    "teacache": teacache,
    "cache-dit": cache_dit,
    "easycache": lambda m: EasyCacheNode.execute(with_input_copy(m), 5.0, 0.1, 0.9, False)[0],
    "lazycache": lambda m: LazyCacheNode.execute(m, 5.0, 0.1, 0.9, False)[0],
}
FLUX_VAE = Autoencoder("flux")


@pytest.fixture(autouse=True)
def temp(tmp_path, monkeypatch):
    monkeypatch.setattr("folder_paths.temp_directory", str(tmp_path))
    return tmp_path


def measured(model, vae=FLUX_VAE):
    return MeasureFidelity.execute(model, vae)[0]


class LossyInName(Method):
    """Changes nothing, so the plain run must equal the first one."""

    slot, role = "lossy_in_name", Role.LOSSY

    def start(self, job, memory):
        return MethodRun()


def sampled_twice(model):
    return measured(with_method(model, LossyInName()))


def assert_sampled_twice_alike(result, model):
    report = result.run["fidelity"]
    assert result.blocks == 2 * sample(model).blocks
    assert (report["psnr"], report["ssim"]) == (None, 1.0)
    assert "the pictures are equal" in report["message"]


def psnr(plain, fast):
    sides = ((FLUX_VAE.decode(r.latent) * 255).clamp(0, 255).byte().numpy() for r in (plain, fast))
    return peak_signal_noise_ratio(*sides)


@pytest.mark.parametrize("comes_first", [False, True])
@pytest.mark.parametrize("cache", CACHES)
def test_the_result_stays_and_the_baseline_is_the_plain_run(cache, comes_first):
    model, cached = shared_model("flux"), CACHES[cache]
    plain, fast = sample(model, 14), sample(cached(model), 14)
    both = sample(cached(measured(model)) if comes_first else measured(cached(model)), 14)
    assert both.equals(fast) and not fast.equals(plain)
    assert both.blocks == fast.blocks + plain.blocks
    assert both.run["fidelity"]["psnr"] == pytest.approx(psnr(plain, fast), abs=1e-3)
    assert len(both.run["steps"]) == 14


@pytest.mark.parametrize(
    "sampler", ["heun", "uni_pc", "euler_ancestral", "dpmpp_2m_sde", "euler_cfg_pp", "dpm_adaptive"]
)
def test_any_sampler(sampler):
    model, job = shared_model("flux"), {"sampler": sampler, "cfg": 2.0}
    plain, fast = sample(model, 10, **job), sample(cache_dit(model), 10, **job)
    both = sample(measured(cache_dit(model)), 10, **job)
    assert both.equals(fast) and not fast.equals(plain)
    assert both.run["fidelity"]["psnr"] == pytest.approx(psnr(plain, fast), abs=1e-3)


def test_the_baseline_has_other_nodes_wrappers_and_the_same_unseeded_noise():
    def noisy(executor, guider, sigmas, arguments, callback, noise, *rest):
        return executor(guider, sigmas, arguments, callback, noise + torch.randn_like(noise), *rest)

    model = sampled_twice(shared_model("flux"))
    model = patches.wrapped(model, noisy, WrappersMP.SAMPLER_SAMPLE)
    assert_sampled_twice_alike(sample(model), shared_model("flux"))


def test_without_a_vae_it_uses_the_preview_and_says_so(temp):
    report = sample(measured(teacache(shared_model("wan")), None), 8).run["fidelity"]
    assert report["measured_on"] == "preview" and "latent preview" in report["message"]
    assert 10 < report["psnr"] < 99
    with Image.open(temp / report["file"]["filename"]) as video:
        assert (video.size, video.n_frames) == ((16, 8), 2)


def test_packed_sound_is_left_out_and_named():
    model = measured(auto_cache(specimen_model("LTX-2")), None)
    report = sample(model, 14, **job_for("LTX-2")).run["fidelity"]
    has_preview = model.model.latent_format.latent_rgb_factors is not None  # Not in ComfyUI 0.16.
    assert report["measured_on"] == ("preview" if has_preview else "latent")
    assert ("sound is not measured" in report["message"]) == has_preview
    assert 10 < report["psnr"] < 99


def test_a_vae_that_fails_costs_no_picture():
    model = teacache(shared_model("wan22_5b"))  # of 48
    result = sample(measured(model, image_vae(32, 1)))  # of 16 channels
    assert result.equals(sample(model))
    report = result.run["fidelity"]
    assert (report["warning"], report["measured_on"]) == (True, "preview")
    assert "the vae failed" in report["message"] and 10 < report["psnr"] < 99


def test_an_interrupt_in_the_plain_run_ends_the_queue():
    calls = []

    def interrupting(executor, *args, **kwargs):
        calls.append(1)
        if len(calls) == 8:
            raise InterruptProcessingException
        return executor(*args, **kwargs)

    with pytest.raises(InterruptProcessingException):
        sample(patches.wrapped(measured(teacache(shared_model("flux"))), interrupting), 6)


def test_the_plain_run_starts_at_a_hook_loras_first_keyframe():
    weights = {"diffusion_model.final_layer.linear.diff": patches.seeded(64, 128) * 0.1}
    hooks, keyframes = (
        comfy.hooks.create_hook_lora(weights, 1.0, 0.0),
        comfy.hooks.HookKeyframeGroup(),
    )
    for strength, start in ((1.0, 0.0), (0.0, 0.5)):
        keyframes.add(comfy.hooks.HookKeyframe(strength, start))
    hooks.set_keyframes_on_hooks(keyframes)
    model = fresh_model("flux")
    result = sample(sampled_twice(model), positive=random_text(1, hooks=hooks))
    assert not result.equals(sample(model))
    assert_sampled_twice_alike(result, model)


def test_a_temp_folder_that_cannot_be_written_costs_no_picture(temp, monkeypatch):
    (temp / "file").touch()
    monkeypatch.setattr("folder_paths.temp_directory", str(temp / "file"))
    model = teacache(shared_model("flux"))
    result = sample(measured(model))
    assert result.equals(sample(model))
    assert "the comparison failed" in result.run["fidelity"]["message"]


def test_with_no_cache_it_says_so_and_samples_once():
    plain, result = sample(shared_model("flux")), sample(measured(shared_model("flux")))
    assert result.blocks == plain.blocks
    assert "nothing to compare" in result.run["fidelity"]["message"]


def test_the_figures_are_scikit_images():
    generator = np.random.default_rng(0)
    plain = generator.integers(0, 256, (3, 70, 1300, 3), np.uint8)
    fast = (plain + generator.normal(0, 20, plain.shape)).clip(0, 255).astype(np.uint8)
    ssims = [
        structural_similarity(*pair, channel_axis=-1) for pair in zip(plain, fast, strict=True)
    ]
    assert similarity.ssim(plain, fast) == pytest.approx(np.mean(ssims), abs=1e-9)
    assert similarity.psnr(plain, fast) == pytest.approx(peak_signal_noise_ratio(plain, fast))


def test_the_samplers_cast_buffers_are_freed_before_decoding():
    buffers, seen = comfy.model_management.STREAM_CAST_BUFFERS, []

    class Stream:
        def synchronize(self):
            pass

    def casts(executor, *args, **kwargs):
        buffers[Stream()] = torch.empty(1)
        return executor(*args, **kwargs)

    vae = SimpleNamespace(
        decode=lambda latent: seen.append(len(buffers)) or FLUX_VAE.decode(latent)
    )
    sample(patches.wrapped(measured(teacache(shared_model("flux")), vae), casts))
    assert seen == [0, 0]


def test_while_a_profile_is_learned_it_does_not_ask_for_the_cache_that_is_there(profiles):
    result = sample(measured(learning(auto_cache(shared_model("flux")))))
    assert "Learn Auto Cache Profile turns the cache off" in result.run["fidelity"]["message"]


@pytest.mark.parametrize("off", [lambda m: auto_cache(m, 1), lambda m: teacache(m, 0)])
def test_a_run_that_skipped_nothing_is_its_own_plain_run(off):
    plain, result = sample(shared_model("flux")), sample(measured(off(shared_model("flux"))))
    assert result.blocks == plain.blocks
    assert (result.run["fidelity"]["psnr"], result.run["fidelity"]["speedup"]) == (None, 1)


@pytest.mark.slow
def test_a_speed_up_that_skipping_cannot_explain_is_flagged():
    calls = []

    def busy_later(executor, *args, **kwargs):
        calls.append(1)
        time.sleep(0.2 * (len(calls) > 7))
        return executor(*args, **kwargs)

    model = patches.wrapped(measured(auto_cache(shared_model("flux"))), busy_later)
    assert "Skipping explains at most 2.00x" in sample(model, 14).run["fidelity"]["message"]


def with_state_until_cleanup(model):
    """Like core's Model Sparse Attention, it uses what it kept of the step before."""
    kept, model = [], model.clone()

    def remembering(executor, *args, **kwargs):
        kept.append(executor(*args, **kwargs))
        return 0.8 * kept[-1] + 0.2 * kept[-2:][0]

    model.add_callback(CallbacksMP.ON_CLEANUP, lambda _: kept.clear())
    return patches.wrapped(model, remembering)


def test_the_plain_run_inherits_no_state_that_other_nodes_drop_at_cleanup():
    model = sampled_twice(with_state_until_cleanup(shared_model("flux")))
    assert_sampled_twice_alike(sample(model), shared_model("flux"))


def test_learning_s_trials_inherit_none_either(profiles):
    since_cleanup, starts, model = [], [], learning(shared_model("flux"))
    model.add_callback(CallbacksMP.ON_CLEANUP, lambda _: since_cleanup.clear())

    def noting(executor, *args):
        starts.append(len(since_cleanup))
        since_cleanup.append(1)
        return executor(*args)

    sample(patches.wrapped(model, noting, WrappersMP.SAMPLER_SAMPLE), 12)
    assert len(starts) > 1 and not any(starts)


@pytest.mark.parametrize("users_flag", [False, True])
def test_the_plain_run_has_comfyui_s_compiler_as_the_user_set_it(monkeypatch, users_flag):
    flags, seen = comfy.cli_args.args, []
    monkeypatch.setattr(flags, "disable_comfy_compiler", users_flag, raising=False)

    def noting(executor, *args, **kwargs):
        seen.append(flags.disable_comfy_compiler)
        return executor(*args, **kwargs)

    sample(patches.wrapped(measured(teacache(shared_model("flux"))), noting), 6)
    assert seen == [True] * 6 + [users_flag] * 6
    assert flags.disable_comfy_compiler == users_flag


def test_a_long_video_s_ssim_takes_some_frames_and_shows_progress_and_can_be_cancelled(monkeypatch):
    model, progress = measured(teacache(shared_model("wan")), Autoencoder("wan")), []
    whole = sample(model, 8).run["fidelity"]
    monkeypatch.setattr(method, "MOST_SSIM_PIXELS", 2 * 64 * 64)
    monkeypatch.setattr(
        "comfy.utils.PROGRESS_BAR_HOOK", lambda *args, **_: progress.append(args[:2])
    )
    part = sample(model, 8).run["fidelity"]
    assert "SSIM is of 2 of the 5 frames" in part["message"] and progress[-1] == (2, 2)
    assert whole["ssim"] < 1
    assert (part["psnr"], part["ssim"]) == (whole["psnr"], pytest.approx(whole["ssim"], abs=0.01))
    monkeypatch.setattr(method, "show_activity", lambda _, text: interrupt("Comparing" in text))
    with pytest.raises(InterruptProcessingException):
        sample(model, 8)


def test_a_loop_of_any_length_has_signatures():
    prompt, ids = DynamicPrompt({"0": {"class_type": "Start", "inputs": {}}}), range(1, 1500)
    for key in ids:
        node = {"class_type": "Pass", "inputs": {"before": [str(key - 1), 0]}}
        prompt.add_ephemeral_node(str(key), node, str(key - 1), "0")
    signature = Graph(prompt).signatures(["Cache"])
    assert signature("1499") != signature("1498")
    assert len(Graph(prompt).lineage("1499")) == 1500
