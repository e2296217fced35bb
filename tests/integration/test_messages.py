"""A cache is never silently inactive, and a setting that cannot work fails before sampling."""

import logging

import comfy.model_patcher
import comfy.samplers
import comfy.supported_models
import pytest
import torch
from comfy.patcher_extension import WrappersMP

from slipstream.harness.demo.sampling import random_text
from slipstream.nodes.cache_dit import ApplyCacheDiT
from support import patches
from support.models import DEPTH, auto_cache, cache_dit, sample, shared_model, teacache, timed

pytestmark = pytest.mark.older_comfyui


def explanation(caplog, model, steps=6, **job):
    with caplog.at_level(logging.INFO, "slipstream"):
        result = sample(model, steps, **job)
    (line,) = (record for record in caplog.records if record.name == "slipstream")
    assert result.message in line.getMessage()
    assert "\n" not in result.message
    if result.run["calls_reused"] == 0:
        assert line.levelno == logging.WARNING
        assert "nothing was skipped, because" in result.message
    return result.message


def test_a_cached_run_logs_one_line(cached, model, caplog):
    message = explanation(caplog, cached(model))
    assert "reused 3 of 6 model calls" in message
    assert "Warning" not in message


def test_warmup_beyond_the_steps(model, caplog):
    assert "Lower warmup" in explanation(caplog, cache_dit(model, warmup=8))


def test_a_four_step_model_at_the_defaults(model, caplog):
    assert "all 4 steps are warm-up" in explanation(caplog, ApplyCacheDiT.execute(model)[0], 4)


def test_a_four_step_model_within_teacaches_retention_steps(wan, caplog):
    patched = teacache(wan, 0.2, model_type="wan2.1_t2v_14B_ret_mode")
    assert "Use more steps" in explanation(caplog, patched, 4)


def test_a_threshold_under_the_polynomials_floor(flux, caplog):
    message = explanation(caplog, teacache(flux, 0.1, model_type="flux"), 12)
    assert "Raise rel_l1_thresh" in message
    assert float(message.split("distance, ")[1].split(",")[0]) > 0.17


def test_threshold_zero(cached, model, caplog):
    assert "is 0. Raise it" in explanation(caplog, cached(model, 0.0))


def test_a_limit_of_zero(model, caplog):
    assert "max_cached_steps" in explanation(caplog, cache_dit(model, max_cached_steps=0))


def test_an_empty_window(model, caplog):
    assert "Widen" in explanation(caplog, teacache(model, start_percent=0.95))


def test_a_forward_that_never_calls_the_hooks(cached, model, caplog):
    def foreign(executor, *args, **kwargs):
        hookless = [{} if isinstance(a, dict) and "patches_replace" in a else a for a in args]
        return executor(*hookless, **kwargs)

    patched = cached(patches.wrapped(model, foreign, WrappersMP.DIFFUSION_MODEL))
    assert "never called its block hooks" in explanation(caplog, patched)


def test_a_sampler_that_bypasses_the_guider(cached, model, caplog):
    def direct(executor, guider, sigmas, extra_args, callback, noise, *_):
        for sigma in sigmas[:-1]:
            guider.predict_noise(noise, sigma[None], extra_args["model_options"])
        return noise

    patched = patches.wrapped(cached(model), direct, WrappersMP.SAMPLER_SAMPLE)
    assert "Use a core sampler" in explanation(caplog, patched)


def test_noise_injecting_samplers_get_a_warning(cached, model, caplog):
    message = explanation(caplog, cached(model), sampler="euler_ancestral")
    assert "Warning: euler_ancestral adds fresh noise" in message


def test_kontext_never_gets_fluxs_polynomial(flux):
    edit = random_text(1, reference_latents=[patches.seeded(1, 16, 8, 8)])
    result = sample(teacache(flux, model_type="flux"), positive=edit)
    assert result.run["cache"]["polynomial"] == "flux-kontext"
    assert "replaced flux" in result.message


def test_wan_14b_at_eight_steps_computes_out_of_range(wan):
    result = sample(teacache(wan, 0.2, model_type="wan2.1_t2v_14B_ret_mode"), 8)
    assert [call["reason"] for call in result.calls[5:]] == ["out_of_range"] * 3
    assert "outside the range of the polynomial" in result.message
    assert result.equals(sample(wan, 8))


def test_no_polynomial_is_borrowed_silently(model):
    assert "TeaCache (self-calibrating)" in sample(teacache(model)).message


@pytest.fixture(scope="module")
def unet():
    config = comfy.supported_models.SD15(
        {
            **{"use_checkpoint": False, "image_size": 32, "legacy": False, "dtype": torch.float32},
            **{"in_channels": 4, "out_channels": 4, "model_channels": 32, "channel_mult": [1]},
            **{"num_res_blocks": [1], "transformer_depth": [1], "transformer_depth_output": [1, 1]},
            **{"transformer_depth_middle": 1, "use_spatial_transformer": True, "context_dim": 32},
        }
    )
    inner = config.get_model({})
    for parameter in inner.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    return comfy.model_patcher.ModelPatcher(inner, torch.device("cpu"), torch.device("cpu"))


def test_a_unet_is_refused_by_name(cached, unet):
    with pytest.raises(ValueError, match=r"does not support this model \(SD15\).*Apply Auto Cache"):
        cached(unet)


def test_auto_cache_works_on_a_unet(unet):
    result, expected = sample(auto_cache(unet), 20, cfg=3), sample(unet, 20, cfg=3)
    assert "reused 10 of 20 model calls." in result.message
    assert result.error(expected) < 1e-3


def test_a_unet_can_be_timed(unet):
    result = sample(timed(unet), 3)
    assert len(result.run["denoise_step_ms"]) == 3
    assert result.run["blocks_run"] is None


@pytest.mark.parametrize(
    ("node", "settings", "message"),
    [
        (cache_dit, {"Fn": DEPTH}, "none of this model's 4 blocks"),
        (cache_dit, {"Fn": 2, "Bn": 2}, "none of this model's 4 blocks"),
        (cache_dit, {"Fn": 0}, "Fn must be 1 or more"),
        (cache_dit, {"scm_policy": "static"}, "choose an scm_preset"),
        (teacache, {"start_percent": 0.8, "end_percent": 0.2}, "is after end_percent"),
        (teacache, {"model_type": "wan2.1_t2v_14B"}, "which is a FLUX.1"),
        (teacache, {"model_type": "hunyuan_video"}, "'hunyuan_video' is not for this model"),
    ],
)
def test_settings_that_cannot_work_fail_in_the_node(node, settings, message):
    with pytest.raises(ValueError, match=message):
        node(shared_model("flux"), **settings)


def test_an_scm_preset_that_does_not_fit_fails_before_the_first_step():
    steps = []
    with pytest.raises(ValueError, match="this sampler runs 5"):
        sample(cache_dit(shared_model("flux"), scm_preset="fast"), 5, callback=steps.append)
    assert not steps
