"""Apply Auto Cache: its budget, and the kinds of fault that the block caches are tested for."""

import gc

import comfy.model_management
import pytest
import torch

from slipstream.harness.demo.sampling import random_text
from support import patches
from support.models import DEPTH, auto_cache, empty_latent, sample, shared_model, teacache


@pytest.mark.parametrize(("steps", "speedup", "real"), [(12, 2, 6), (20, 1.5, 13), (30, 4, 7)])
def test_it_keeps_to_its_budget(model, steps, speedup, real):
    result = sample(auto_cache(model, speedup), steps)
    assert result.blocks == result.run["blocks_run"] == real * DEPTH
    assert len(result.reused_steps) == steps - real
    assert 0 not in result.reused_steps
    assert "Warning" not in result.message


@pytest.mark.parametrize("sampler", ["heun", "dpm_2", "uni_pc", "dpm_fast", "euler_ancestral"])
def test_counts_match_under_any_sampler(wan, sampler):
    result = sample(auto_cache(wan), 12, sampler=sampler)
    assert result.run["blocks_run"] == result.blocks == len(result.calls) // 2 * DEPTH
    assert ("Warning" in result.message) == (sampler == "euler_ancestral")


@pytest.mark.second_device
def test_speedup_1_is_bit_identical(model):
    result = sample(auto_cache(model, 1), 8, cfg=3)
    assert result.equals(sample(model, 8, cfg=3))
    assert "nothing was skipped, because speedup is 1" in result.message


def test_it_holds_back_on_few_steps_and_says_so(flux):
    four, eight = sample(auto_cache(flux), 4), sample(auto_cache(flux, 4), 8)
    assert four.equals(sample(flux, 4))
    assert "nothing was skipped, because steps is 4" in four.message
    assert (
        "Skipping begins at 8 steps" in four.message
        and not sample(auto_cache(flux), 7).reused_steps
    )
    assert "With a profile" not in sample(auto_cache(flux, 2, "missing"), 4).message
    assert len(eight.reused_steps) == 4
    assert "Warning: it held back" in eight.message


def linear_in_sigma(model):
    """A model whose velocity interpolation gets exactly, and holding does not."""

    def answer(apply, call):
        x, sigma = call["input"], call["timestep"].view(-1, 1, 1, 1)
        apply(x, call["timestep"], **call["c"])
        start, slope = (patches.seeded(*x.shape, seed=seed).to(x) for seed in (5, 6))
        return x - sigma * (start + sigma * slope)

    model = model.clone()
    model.set_model_unet_function_wrapper(answer)
    return model


@pytest.mark.parametrize("sampler", ["euler", "heun", "dpmpp_2m", "uni_pc", "lms", "euler_cfg_pp"])
@pytest.mark.parametrize("last_step", [None, 14])
def test_the_debt_is_repaid_through_any_sampler_and_split(sampler, last_step):
    model, job = linear_in_sigma(shared_model("flux")), {"sampler": sampler, "last_step": last_step}
    result = sample(auto_cache(model), 20, **job)
    assert result.run["calls_reused"] >= 7
    assert result.error(sample(model, 20, **job)) < 1e-3


@pytest.mark.second_device
def test_an_inpainting_mask_keeps_what_it_protects(flux):
    latent, mask = patches.seeded(1, 16, 8, 8), torch.ones(1, 1, 8, 8)
    mask[..., :4] = 0
    result, expected = (sample(m, 16, latent, noise_mask=mask) for m in (auto_cache(flux), flux))
    assert result.reused_steps
    torch.testing.assert_close(result.latent[..., :4], latent[..., :4], rtol=0, atol=1e-4)
    assert result.error(expected) < 0.03


def test_no_state_outlives_a_run_or_stays_on_the_model(wan):
    def interrupt(step, *_):
        if step == 5:
            raise comfy.model_management.InterruptProcessingException

    patched, plain = auto_cache(wan), sample(wan, 12)
    first = sample(patched, 12)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        sample(patched, 12, seed=3, callback=interrupt)
    sample(patched, 12, empty_latent(wan, side=16), positive=random_text(9), denoise=0.5)
    assert sample(patched, 12).equals(first)
    assert sample(wan, 12).equals(plain)
    assert "replaced the TeaCache" in sample(auto_cache(teacache(wan)), 12).message


@pytest.mark.parametrize(
    "patch", [patches.block_patch, patches.attention_override, patches.unet_wrapper, patches.lora]
)
def test_other_patches_survive_on_either_side(flux, patch):
    before, after = sample(auto_cache(patch(flux)), 12), sample(patch(auto_cache(flux)), 12)
    assert before.equals(after)
    assert not before.equals(sample(auto_cache(flux), 12))
    assert before.error(sample(patch(flux), 12)) < 0.03


def test_unbatched_prompts_and_a_batch_of_two(wan):
    job = {
        "cfg": 4,
        "positive": random_text(1, 7),
        "negative": random_text(2, 11),
        "latent": empty_latent(wan, 2),
    }
    result = sample(auto_cache(wan), 12, **job)
    assert (len(result.calls), result.blocks) == (24, 12 * DEPTH)
    assert result.error(sample(wan, 12, **job)) < 0.03


def test_memory_is_flat_and_latent_sized():
    def latents():
        return sum(type(o) is torch.Tensor and o.shape[-3:] == (16, 6, 6) for o in gc.get_objects())

    def held(model, steps):
        counts = []
        sample(model, steps, torch.zeros(1, 16, 6, 6), callback=lambda *_: counts.append(latents()))
        return max(counts)

    model = shared_model("flux")
    gc.freeze()
    try:
        cached = auto_cache(model, 4)
        # 5 velocities, 2 settled debts, 3 skipped latents, and the model's last 2 answers.
        assert held(cached, 200) <= held(model, 20) + 12
        assert held(cached, 200) == held(cached, 400)
        assert latents() == 0
    finally:
        gc.unfreeze()
