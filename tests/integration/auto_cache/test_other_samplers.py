"""Samplers are judged by what they do. These do what RES4LYF's and Detail Daemon do."""

from itertools import pairwise

import comfy.sample
import comfy.samplers
import pytest
import torch
from comfy.k_diffusion.sampling import sample_euler
from comfy.model_patcher import set_model_options_post_cfg_function
from comfy.patcher_extension import WrappersMP

from slipstream.harness.demo.sampling import random_text
from slipstream.runtime.reporting import journal
from support import patches
from support.models import (
    Sampled,
    auto_cache,
    cache_dit,
    empty_latent,
    sample,
    shared_model,
    teacache,
)

pytestmark = pytest.mark.older_comfyui
CFG_PP = [name for name in comfy.samplers.SAMPLER_NAMES if "cfg_pp" in name]


def midpoint(model, x, sigmas, extra_args, callback, disable, start=0, noise=0.0, clamp=None):
    """In double precision, and only on the part of its sigmas from `start` to the first zero."""
    x, ones = x.double(), x.new_ones(len(x))

    def slope(x, sigma):
        return (x - model(x.float(), sigma * ones, **extra_args)) / sigma

    for i, (sigma, after) in enumerate(pairwise(sigmas[start:])):
        middle = x + (after - sigma) / 2 * slope(x, sigma)
        if callback:
            callback({"x": x, "i": i, "sigma": sigma, "denoised": x})
        x = x + (after - sigma) * slope(middle, (sigma + after) / 2)
        x = x + noise * after * patches.seeded(*x.shape, seed=i).to(x)
        x = x.clamp(-clamp, clamp) if clamp else x
        if after == 0:
            break
    return x.float()


def lowered_sigmas(model, x, sigmas, **keywords):
    def lowered(x, sigma, **extra_args):
        return model(x, sigma * (0.97 if 0.3 < sigma[0] < 0.9 else 1), **extra_args)

    return sample_euler(lowered, x, sigmas, **keywords)


def sigmas_of(model, steps):
    return comfy.samplers.calculate_sigmas(
        model.get_model_object("model_sampling"), "simple", steps
    )


@torch.inference_mode()
def sample_with(model, function, sigmas=None, **options):
    latent, sampler = empty_latent(model), comfy.samplers.KSAMPLER(function, options)
    sigmas = sigmas_of(model, 16) if sigmas is None else sigmas
    noise, texts = comfy.sample.prepare_noise(latent, 0), (random_text(1), random_text(2))
    journal.current_runs()
    result = comfy.sample.sample_custom(
        model, noise, 1.0, sampler, sigmas, *texts, latent, disable_pbar=True, seed=0
    )
    return Sampled(result, 0, next(reversed(journal.current_runs()), None))


@pytest.mark.parametrize("function", [midpoint, lowered_sigmas])
def test_another_packs_sampler_gains(function):
    model = shared_model("flux")
    result, plain = sample_with(auto_cache(model), function), sample_with(model, function)
    assert result.run["calls_reused"] == len(result.calls) // 2
    assert "Warning" not in result.message
    assert result.error(plain) < sample_with(model, function, sigmas_of(model, 8)).error(plain)


@pytest.mark.parametrize("sampler", CFG_PP)
def test_cfg_pp_samplers_gain(sampler):
    model, job = shared_model("flux"), {"sampler": sampler, "cfg": 1.5}
    result, plain = sample(auto_cache(model), 16, **job), sample(model, 16, **job)
    assert result.run["calls_reused"] >= 7
    assert ("adds fresh noise" in result.message) == ("ancestral" in sampler)
    assert result.error(plain) < sample(model, 9, **job).error(plain)


def test_a_cfg_pp_sampler_at_a_high_cfg_is_left_alone():
    model, job = shared_model("flux"), {"sampler": "euler_cfg_pp", "cfg": 3}
    result = sample(auto_cache(model), 16, **job)
    assert result.equals(sample(model, 16, **job)) and "at cfg 3 would magnify" in result.message


def test_another_nodes_post_cfg_function_is_not_taken_for_the_samplers():
    def late_hook(model, x, sigmas, extra_args, **keywords):
        def hooked(x, sigma, model_options, **others):
            if sigma[0] < 0.6:
                model_options = set_model_options_post_cfg_function(
                    model_options.copy(), lambda results: results["denoised"]
                )
            return model(x, sigma, model_options=model_options, **others)

        return sample_euler(hooked, x, sigmas, extra_args, **keywords)

    model = shared_model("flux").clone()
    model.set_model_sampler_post_cfg_function(lambda r: r["denoised"] - 0.3 * r["cond_denoised"])
    result = sample_with(auto_cache(model), late_hook)
    assert result.run["calls_reused"]
    assert result.error(sample_with(model, late_hook)) < 0.03


@pytest.mark.parametrize(
    ("options", "warning"),
    [({"noise": 0.05}, "adds fresh noise"), ({"clamp": 0.2}, "cannot be corrected afterwards")],
)
def test_noise_and_clamping_are_found_under_any_name(options, warning):
    result = sample_with(auto_cache(shared_model("flux")), midpoint, **options)
    assert result.run["calls_reused"] == 16
    assert warning in result.message


def test_an_ancestral_sampler_without_noise_is_not_warned_of():
    function = comfy.samplers.sampler_object("euler_ancestral").sampler_function
    assert "Warning" not in sample_with(auto_cache(shared_model("flux")), function, eta=0).message


def test_dpm_adaptive_is_left_alone():
    model = shared_model("flux")
    result = sample(auto_cache(model), 8, sampler="dpm_adaptive")
    assert "nothing was skipped, because the sampler" in result.message
    assert result.equals(sample(model, 8, sampler="dpm_adaptive"))


def test_a_sampler_that_needs_the_real_latent_is_left_alone():
    def guided(model, x, sigmas, **keywords):
        return sample_euler(model, x + patches.seeded(1, 16, 8, 8).to(x), sigmas, **keywords)

    model = shared_model("flux")
    result = sample_with(auto_cache(model), guided)
    assert "cannot be tried without its model (RuntimeError" in result.message
    assert result.equals(sample_with(model, guided))


@pytest.mark.parametrize("first", [0, 9])
def test_unforeseen_sigmas_are_computed_and_named(first):
    def rescale(executor, guider, sigmas, *args):
        return executor(guider, torch.cat([sigmas[:first], sigmas[first:] * 0.9]), *args)

    def rescaled(model):
        return sample(patches.wrapped(model, rescale, WrappersMP.SAMPLER_SAMPLE), 16)

    result = rescaled(auto_cache(shared_model("flux")))
    assert {call["reason"] for call in result.calls[first:]} == {"fallback"}
    assert "unforeseen sigma" in result.message
    assert result.run["cache"]["warning"]
    assert result.error(rescaled(shared_model("flux"))) <= (0.03 if first else 0)


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("kind", ["teacache", "cache_dit", "auto_cache"])
def test_a_sampler_that_runs_only_the_end_of_its_sigmas(models, kind, padded):
    model = getattr(models, kind)(shared_model("flux"))
    sigmas = sigmas_of(model, 20)
    given = torch.nn.functional.pad(sigmas, (1, 3)) if padded else sigmas
    result = sample_with(model, midpoint, given, start=8 + padded)
    alone = sample_with(model, midpoint, sigmas[8:])
    assert (result.run["settings"]["steps"], result.run["unit"]) == (12, "step")
    assert result.run["calls_reused"]
    assert [call["reason"] for call in result.calls] == [call["reason"] for call in alone.calls]


def test_warm_up_and_the_last_step_are_those_of_the_part_that_runs():
    model = cache_dit(shared_model("flux"), warmup=3)
    given = torch.nn.functional.pad(sigmas_of(model, 20), (1, 3))
    steps = sample_with(model, midpoint, given, start=9).run["steps"]
    reasons = [step["calls"][0]["reason"] for step in steps]
    assert reasons[:4] == ["warmup"] * 3 + ["below_threshold"]
    last = sample_with(teacache(shared_model("flux")), midpoint, given, start=9).run["steps"][-1]
    assert last["calls"][0]["reason"] == "last_step"
