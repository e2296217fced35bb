"""Other nodes cannot tell that Auto Cache is there. Each here is a look-alike of a real one."""

from dataclasses import replace
from itertools import pairwise

import comfy.sample
import comfy.samplers
import pytest
import torch
from comfy.model_patcher import set_model_options_post_cfg_function
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_apg import APG
from comfy_extras.nodes_context_windows import ContextWindowsManualNode
from comfy_extras.nodes_perpneg import Guider_PerpNeg

from slipstream.harness.benchmarks.fidelity import cells
from slipstream.harness.benchmarks.fidelity.subjects import Setting, subject
from slipstream.harness.demo.sampling import random_text
from slipstream.runtime.reporting import journal
from support import patches
from support.models import auto_cache, empty_latent, learn, learning, sample, shared_model

pytestmark = pytest.mark.usefixtures("profiles")
POST_CFG = "sampler_post_cfg_function"


def sigmas_of(model, steps):
    sampling = model.get_model_object("model_sampling")
    return comfy.samplers.calculate_sigmas(sampling, "simple", steps)


def switching(model):
    """It changes inside the model, so that skipped steps are computed afterwards."""

    def scaled(apply, call):
        denoised = apply(call["input"], call["timestep"], **call["c"])
        return call["input"].lerp(denoised, 1 if call["timestep"][0] > 0.85 else 0.5)

    model = model.clone()
    model.set_model_unet_function_wrapper(scaled)
    return model


@pytest.mark.parametrize(
    ("steps", "sampler", "kind"),
    [
        (20, "euler", "default"),
        (8, "res_multistep", "default"),
        (24, "euler", "switching"),
        (12, "euler_ancestral", "default"),
        (8, "euler", "profile"),
    ],
)
@pytest.mark.older_comfyui
def test_a_cfg_function_runs_once_an_evaluation_on_good_answers_with_no_hook(steps, sampler, kind):
    def watch(arguments):
        assert POST_CFG not in arguments["model_options"]
        listed = arguments["model_options"]["transformer_options"]["sample_sigmas"]
        assert (listed == arguments["sigma"][0]).any()
        seen.append(torch.stack([arguments["cond_denoised"], arguments["uncond_denoised"]]))
        return arguments["uncond"].lerp(arguments["cond"], arguments["cond_scale"])

    demo = subject("demo-flux").for_learning(0)
    model, seen, job = demo.model.clone(), [], {"cfg": 3, "sampler": sampler, "latent": demo.latent}
    job |= {"positive": demo.conditioning(), "negative": demo.conditioning(negative=True)}
    model = switching(model) if kind == "switching" else model
    model.set_model_sampler_cfg_function(watch)
    if kind == "profile":
        learn(model, steps, **job)
    seen.clear()
    sample(model, steps, **job)
    cached, shown = auto_cache(model, 2, "p" if kind == "profile" else ""), []
    result = sample(cached, steps, callback=lambda _, x0, *rest: shown.append(x0), **job)
    assert result.reused_steps and len(seen) == 2 * steps
    assert ("missed badly" in result.message) == (kind == "switching")
    if steps == 20:
        plain, ours = (each[result.reused_steps] for each in torch.stack(seen).split(steps))
        forecasts = torch.stack(shown)[result.reused_steps].to(ours)
        torch.testing.assert_close(ours[:, 1].lerp(ours[:, 0], 3), forecasts, atol=1e-3, rtol=0)
        missed = (forecasts - plain[:, 1].lerp(plain[:, 0], 3)).norm()
        assert max((ours - plain)[:, prompt].norm() for prompt in (0, 1)) < missed


@pytest.mark.parametrize("profile", ["", "p"])
def test_the_callback_gets_the_denoised_latent_without_the_debt(profile):
    """SamplerCustomAdvanced's denoised_output is the last one, and previews are the others."""
    job = subject("demo-flux")
    settings = {"latent": job.latent[:2], "sigmas": sigmas_of(job.model, 28)[:15]}
    settings["positive"] = replace(job, text=job.text[:2]).conditioning()
    if profile:
        learn(job.model, 14, queues=2, **settings)
    shown = []
    for model in (job.model, auto_cache(job.model, 2, profile)):
        result = sample(model, 14, callback=lambda _, x0, *rest: shown.append(x0), **settings)
    assert len(result.reused_steps) == 7 and "Warning" not in result.message
    errors = [(b - a).norm() / a.norm() for a, b in zip(shown[:14], shown[14:], strict=True)]
    assert errors[-1] < 0.02 and max(errors) < 0.1


def margin(patch, speedup, steps=28, cfg=4):
    """Returns Auto Cache's PSNR on the demo FLUX, its lead over fewer steps, and its message."""
    job = subject("demo-flux")
    job = replace(job, model=patch(job.model), cfg=cfg, latent=job.latent[:4], text=job.text[:4])
    setting = type("Patched", (Setting,), {"subject": job})("", "simple", "euler", steps, 7)
    plain = cells.sampled(setting, job.model)
    ours = cells.sampled(setting, auto_cache(job.model, speedup))
    psnr = ours.against(plain).psnr
    assert ours.calls <= 0.6 * plain.calls
    return psnr, psnr - cells.fewer_steps(setting, plain, ours.calls).psnr, ours.message


def test_apg_with_momentum_beats_fewer_steps():
    assert margin(lambda model: APG.execute(model, 1.0, 5.0, -0.75)[0], 2)[1] > 0


def test_one_step_of_a_high_cfg_is_seen_on_the_way_up_and_down():
    def spike(model):
        sigma = float(sigmas_of(model, 28)[10])

        def set_cfg(executor, x, now, *args):
            executor.class_obj.cfg = 7 if float(now[0]) == sigma else 3
            return executor(x, now, *args)

        return patches.wrapped(model, set_cfg, WrappersMP.PREDICT_NOISE)

    (psnr, _, message), steady = margin(spike, 3, cfg=3), margin(lambda m: m, 3, cfg=3)[0]
    assert psnr > steady - 1
    assert len(message.split("changed at sigma ")[1].split(", so")[0].split(", ")) == 2


@pytest.mark.parametrize("where", ["cfg function", "model"])
def test_a_first_step_with_no_velocity_costs_nothing(where):
    def zero_init(model):
        def guided(given):
            return given["cond"] * float(given["sigma"][0] < 1)

        def wrapper(apply, call):
            denoised = apply(call["input"], call["timestep"], **call["c"])
            return denoised if call["timestep"][0] < 1 else call["input"]

        model = model.clone()
        if where == "model":
            model.set_model_unet_function_wrapper(wrapper)
        else:
            model.set_model_sampler_cfg_function(guided)
        return model

    assert margin(zero_init, 3, cfg=1)[0] > margin(lambda model: model, 3, cfg=1)[0] - 1


class SkipsTheNegativePass(comfy.samplers.CFGGuider):
    """As Lightricks' MultimodalGuider does at cfg 1."""

    def predict_noise(self, x, timestep, model_options={}, seed=None):  # noqa: B006
        conds = [self.conds["positive"]]
        (denoised,) = comfy.samplers.calc_cond_batch(
            self.inner_model, conds, x, timestep, model_options
        )
        if model_options.get(POST_CFG):
            raise UnboundLocalError("noise_pred_neg")
        return denoised


@torch.inference_mode()
def guided_by(guider, model, sampler, cfg=1.0, steps=14):
    guider, latent = guider(model), empty_latent(model)
    guider.set_conds(random_text(1), random_text(2))
    guider.set_cfg(cfg)
    noise, sigmas = comfy.sample.prepare_noise(latent, 0), sigmas_of(model, steps)
    result = guider.sample(noise, latent, sampler, sigmas, disable_pbar=True, seed=0)
    return result, next(reversed(journal.current_runs()), None)


def test_a_guider_that_reads_the_negative_pass_only_for_hooks():
    model, euler = shared_model("flux"), comfy.samplers.sampler_object("euler")
    plain, _ = guided_by(SkipsTheNegativePass, model, euler)
    watched, run = guided_by(SkipsTheNegativePass, learning(model), euler)
    assert watched.equal(plain) and run["learning"]["learned"]
    fast, run = guided_by(SkipsTheNegativePass, auto_cache(model), euler)
    assert run["calls_reused"] == 7 and (fast - plain).norm() < 0.02 * plain.norm()


def keeps_the_shortcut(model, x, sigmas, extra_args, callback, disable):
    """As newer ComfyUI's cfgpp_ud10_ab, it leaves out the negative pass at cfg 1."""
    found = []

    def hook(given):
        found.append(given["cond_denoised" if given["uncond"] is None else "uncond_denoised"])
        return given["denoised"]

    options = set_model_options_post_cfg_function(extra_args["model_options"].copy(), hook)
    for sigma, after in pairwise(sigmas):
        denoised = model(x, sigma * x.new_ones(len(x)), **extra_args | {"model_options": options})
        x = (1 - after) * denoised + after * (x - (1 - sigma) * found.pop()) / sigma
    return x


@pytest.mark.parametrize("cfg", [1, 1.5])
def test_a_cfg_pp_sampler_that_keeps_the_shortcut_at_cfg_1(cfg):
    model, job = shared_model("flux"), (comfy.samplers.KSAMPLER(keeps_the_shortcut), cfg)
    plain, _ = guided_by(comfy.samplers.CFGGuider, model, *job)
    fast, run = guided_by(comfy.samplers.CFGGuider, auto_cache(model), *job)
    fewer, _ = guided_by(comfy.samplers.CFGGuider, model, *job, steps=7)
    assert run["calls_reused"] == 7 and (fast - plain).norm() < (fewer - plain).norm()


def test_two_prompts_at_each_sigma_are_named_and_not_blamed_on_the_steps():
    class Alternating(comfy.samplers.CFGGuider):
        count = 0

        def predict_noise(self, x, timestep, model_options={}, seed=None):  # noqa: B006
            self.count += 1
            conds = [self.conds["positive" if self.count % 2 else "negative"]]
            return comfy.samplers.calc_cond_batch(
                self.inner_model, conds, x, timestep, model_options
            )[0]

    model, heun = shared_model("flux"), comfy.samplers.sampler_object("heun")
    fast, run = guided_by(Alternating, auto_cache(model), heun)
    assert "nothing was skipped, because cfg, the prompts" in run["cache"]["message"]
    assert run["calls"] == 27 and "more steps" not in run["cache"]["message"]
    torch.testing.assert_close(fast, guided_by(Alternating, model, heun)[0], atol=1e-4, rtol=0)


def test_context_windows_are_forecast_as_one_latent():
    settings = {"context_length": 3, "context_overlap": 1, "context_schedule": "standard_static"}
    settings |= {"context_stride": 1, "closed_loop": False, "fuse_method": "pyramid", "dim": 2}
    model = ContextWindowsManualNode.execute(shared_model("wan"), **settings, freenoise=False)[0]
    job = {"latent": empty_latent(model, frames=5), "sampler": "res_multistep"}
    plain, fast = sample(model, 8, **job), sample(auto_cache(model), 8, **job)
    assert (fast.blocks, len(fast.calls)) == (plain.blocks // 2, 16)
    assert fast.error(plain) < sample(model, 4, **job).error(plain)


def restless(model, amount):
    def noisy(apply, call):
        x, sigma = call["input"], float(call["timestep"][0])
        noise = patches.seeded(*x.shape, seed=round(sigma * 1e5)).to(x)
        return apply(x, call["timestep"], **call["c"]) + amount * sigma * noise

    model = model.clone()
    model.set_model_unet_function_wrapper(noisy)
    return model


def test_large_misses_through_half_a_run_get_a_warning():
    model = restless(shared_model("flux"), 0.25)
    assert "missed by over 30% through" in sample(auto_cache(model), 30).message


def test_where_forecasts_are_useless_it_starts_over_with_the_plain_run():
    model, shown = restless(shared_model("flux"), 1), []
    ours, plain = (
        sample(each, 30, callback=lambda _, x0, *rest: shown.append(x0))
        for each in (auto_cache(model), model)
    )
    assert ours.equals(plain) and shown[-31].equal(shown[-1])
    assert "started over" in ours.message and plain.blocks < ours.blocks < 1.25 * plain.blocks


class RepeatsHalfOfItsAnswer(comfy.samplers.CFGGuider):
    """As LTX-2's guider does with skip_step."""

    count = 0

    def predict_noise(self, *args, **kwargs):
        denoised, self.count = super().predict_noise(*args, **kwargs), self.count + 1
        if self.count % 2 == 0:
            denoised = torch.cat([denoised[:, :, :1], self.last[:, :, 1:]], 2)
        self.last = denoised
        return denoised


@pytest.mark.parametrize(
    ("kind", "share"),
    [
        ("APG", 0.1),
        ("skip_step", 0.1),
        ("Perp-Neg", 0.5),
        pytest.param(
            "Perp-Neg",
            0.1,
            marks=pytest.mark.xfail(strict=True, reason="it leads by 9 dB, at no extra work now"),
        ),
    ],
)
def test_a_guider_that_forecasts_cannot_follow_beats_fewer_steps_by_far(kind, share):
    demo = subject("demo-wan")
    demo = replace(demo, latent=demo.latent[:2], text=demo.text[:2])
    texts = [demo.conditioning(), demo.conditioning(negative=True)]
    model = APG.execute(demo.model, 1.0, 5.0, -0.75)[0] if kind == "APG" else demo.model

    @torch.inference_mode()
    def pictures(model, steps):
        guider = {"Perp-Neg": Guider_PerpNeg, "skip_step": RepeatsHalfOfItsAnswer}
        guider = guider.get(kind, comfy.samplers.CFGGuider)(model)
        other = [replace(demo, text=demo.other_text[:2]).conditioning()] * (kind == "Perp-Neg")
        guider.set_conds(texts[0], *other, texts[1])
        guider.set_cfg(4, *[1.0] * len(other))
        noise, euler = patches.seeded(*demo.latent.shape), comfy.samplers.sampler_object("euler")
        latent = guider.sample(
            noise, demo.latent, euler, sigmas_of(model, steps), disable_pbar=True
        )
        return demo.decode(latent)

    plain, ours, half = pictures(model, 20), pictures(auto_cache(model), 20), pictures(model, 10)
    assert (ours - plain).square().mean() < share * (half - plain).square().mean()
    run = journal.current_runs()[-1]
    assert kind != "Perp-Neg" or 2 * run["calls_reused"] == run["calls"]
