"""What the model is asked changes while it samples, or its answers turn to NaN."""

import json

import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comfy_extras import nodes_custom_sampler
from comfy_extras.nodes_slg import SkipLayerGuidanceDiT

from slipstream.harness.demo import sampling
from slipstream.harness.demo.sampling import random_text
from slipstream.runtime.reporting import journal
from support import patches
from support.models import auto_cache, empty_latent, sample, shared_model

pytestmark = pytest.mark.older_comfyui
STEPS, SWITCH = 24, 9  # the first step that starts after 35%


def with_cfg(model, cfg_at):
    def set_cfg(executor, x, sigma, *args):
        executor.class_obj.cfg = cfg_at(float(sigma[0]))
        return executor(x, sigma, *args)

    return patches.wrapped(model, set_cfg, WrappersMP.PREDICT_NOISE)


def switch_sigma(model):
    return model.get_model_object("model_sampling").percent_to_sigma(0.35)


def cfg_override(model):
    if not hasattr(nodes_custom_sampler, "CFGOverride"):
        pytest.skip("this ComfyUI has no CFG Override")
    return nodes_custom_sampler.CFGOverride.execute(model, 1.0, 0.35, 1.0)[0]


def lower_cfg(model):
    return with_cfg(model, lambda sigma: 4 if sigma > switch_sigma(model) else 2)


def skip_layers(model):
    return SkipLayerGuidanceDiT.execute(model, 3.0, 0.0, 0.35, "1", "0", 0.0)[0]


def hidden_switch(model):
    def scaled(apply, call):
        denoised = apply(call["input"], call["timestep"], **call["c"])
        return call["input"].lerp(denoised, 1 if call["timestep"][0] > switch_sigma(model) else 0.5)

    model = model.clone()
    model.set_model_unet_function_wrapper(scaled)
    return model


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (cfg_override, "changed at sigma"),
        (lower_cfg, "changed at sigma"),
        (skip_layers, "changed at sigma"),
        (hidden_switch, "Warning: its forecasts missed badly"),
    ],
)
@pytest.mark.second_device
def test_auto_cache_computes_around_a_change(change, said):
    model = shared_model("flux")
    result, plain = (sample(m, STEPS, cfg=4) for m in (auto_cache(change(model), 3), change(model)))
    steady = sample(auto_cache(model, 3), STEPS, cfg=4)
    assert said in result.message
    assert {SWITCH - 1, SWITCH}.isdisjoint(result.reused_steps)
    assert len(result.reused_steps) >= len(steady.reused_steps) - 3
    assert result.run["blocks_run"] == result.blocks
    assert result.error(plain) < 2 * steady.error(sample(model, STEPS, cfg=4))


def test_both_sides_of_a_change_of_prompt_are_real_and_within_the_budget(flux):
    positive = random_text(1, end_percent=0.42) + random_text(3, start_percent=0.42)
    result = sample(auto_cache(flux, 2.5), 20, positive=positive)
    assert len(result.reused_steps) == 12
    assert {8, 9}.isdisjoint(result.reused_steps)
    assert result.error(sample(flux, 20, positive=positive)) < 0.03


@pytest.mark.parametrize("kind", ["auto_cache", "teacache", "cache_dit"])
def test_a_ramp_of_cfg_is_no_change(models, kind):
    model = getattr(models, kind)(shared_model("flux"))
    ramped = sample(with_cfg(model, lambda sigma: 2 + 2 * sigma), STEPS, cfg=4)
    assert ramped.reused_steps == sample(model, STEPS, cfg=4).reused_steps != []


def first_steps_of_streams(result):
    firsts = {}
    for step in result.run["steps"]:
        for call in step["calls"]:
            firsts.setdefault(call["stream"], step["index"])
    return sorted(set(firsts.values()))


@pytest.mark.parametrize("change", [cfg_override, lower_cfg])
def test_block_caches_start_a_new_stream_where_cfg_changes(cached, change):
    result = sample(cached(change(shared_model("flux"))), STEPS, cfg=4)
    assert first_steps_of_streams(result) == [0, SWITCH]
    assert SWITCH not in result.reused_steps


def test_block_caches_start_a_new_stream_where_one_of_two_controlnets_ends(cached):
    first, second = patches.FixedControl(), patches.FixedControl()
    first.timestep_percent_range = (0.0, 0.35)
    positive = random_text(1, control=second.set_previous_controlnet(first))
    result = sample(cached(shared_model("flux")), STEPS, positive=positive)
    assert first_steps_of_streams(result) == [0, SWITCH]


def test_a_guider_that_calls_the_model_itself_is_not_run_on_skipped_steps():
    def directly(arguments):
        (cond,), model, x = arguments["conds"][0], arguments["model"], arguments["input"]
        options = arguments["model_options"]["transformer_options"]
        inputs = {name: value.cond for name, value in cond["model_conds"].items()}
        return [model.apply_model(x, arguments["sigma"], transformer_options=options, **inputs), x]

    model = shared_model("flux").clone()
    model.set_model_sampler_calc_cond_batch_function(directly)
    assert sample(auto_cache(model), STEPS).blocks == sample(model, STEPS).blocks / 2


@pytest.mark.parametrize("kind", ["auto_cache", "teacache", "cache_dit"])
@pytest.mark.parametrize("below", [2.0, 0.6])
def test_a_nan_latent_is_named(models, kind, below):
    def overflow(apply, call):
        x = call["input"] * (torch.nan if call["timestep"][0] < below else 1)
        return apply(x, call["timestep"], **call["c"])

    model = getattr(models, kind)(shared_model("flux"))
    model.set_model_unet_function_wrapper(overflow)
    sampling.sample(model, empty_latent(model), 12)
    run = journal.current_runs()[-1]
    assert "the latent holds NaN" in run["cache"]["message"]
    assert "Raise" not in run["cache"]["message"]
    assert run["cache"]["warning"]
    json.dumps(run, allow_nan=False)
