"""Our node on ComfyUI's models against `cache_dit.enable_cache` on diffusers', same weights."""

import cache_dit
import comfy.sample
import pytest
import torch
from comfy.patcher_extension import WrappersMP

from slipstream.nodes.cache_dit import ApplyCacheDiT
from support import diffusers_twins as twins
from support import patches
from support.models import empty_latent, sample

STEPS = 16
SIGMAS = torch.linspace(1, 0, STEPS + 1) ** 0.6
BASE = {"Fn": 1, "Bn": 0, "warmup": 4, "rdt": 0.24, "max_continuous_cached_steps": 3}
CASES = {
    "defaults": {},
    "F2 ends at the double blocks": {"Fn": 2},
    "F3 B2": {"Fn": 3, "Bn": 2},
    "F1 B8": {"Bn": 8},
    "no limit in a row": {"max_continuous_cached_steps": -1, "warmup": 1},
    "limit in all": {"max_cached_steps": 3, "rdt": 0.6},
    "one in a row": {"max_continuous_cached_steps": 1},
    "taylorseer": {"calibrator": "taylorseer", "Bn": 1},
    "taylorseer order 2": {"calibrator": "taylorseer", "taylorseer_order": 2},
    "dmd": {"calibrator": "dmd", "warmup": 6},
    "foca": {"calibrator": "foca"},
    "scm dynamic": {"scm_preset": "fast"},
    "scm static": {"scm_preset": "ultra", "scm_policy": "static", "calibrator": "taylorseer"},
}


def reference(family, noise, settings, cfg):
    network, ran = twins.twin(family), []
    if family == "flux":
        blocks = [*network.transformer_blocks, *network.single_transformer_blocks]
    else:
        blocks = list(network.blocks)
    network.register_forward_pre_hook(lambda *_: ran.append([]))
    for block in blocks:
        block.register_forward_hook(lambda *_: ran[-1].append(1))
    preset = settings.get("scm_preset")
    config = cache_dit.DBCacheConfig(
        Fn_compute_blocks=settings["Fn"],
        Bn_compute_blocks=settings["Bn"],
        max_warmup_steps=settings["warmup"],
        residual_diff_threshold=settings["rdt"],
        max_continuous_cached_steps=settings["max_continuous_cached_steps"],
        max_cached_steps=settings.get("max_cached_steps", -1),
        steps_computation_mask=preset
        and cache_dit.steps_mask(total_steps=STEPS, mask_policy=preset),
        steps_computation_policy=settings.get("scm_policy", "dynamic"),
        enable_separate_cfg=cfg != 1,
        num_inference_steps=STEPS,
    )
    calibrator = {
        "taylorseer": cache_dit.TaylorSeerCalibratorConfig(
            taylorseer_order=settings.get("taylorseer_order", 1)
        ),
        "dmd": cache_dit.caching.DMDCalibratorConfig(),
        "foca": cache_dit.caching.FoCaCalibratorConfig(),
    }.get(settings.get("calibrator"))
    cache_dit.enable_cache(network, cache_config=config, calibrator_config=calibrator)
    try:
        return twins.euler(network, noise, SIGMAS, cfg), [len(call) for call in ran]
    finally:
        cache_dit.disable_cache(network)


def one_at_a_time(executor, model, conds, *args):
    """As diffusers' Wan pipeline calls the model."""
    cond = executor(model, [conds[0], None], *args)[0]
    return [cond, executor(model, [None, conds[1]], *args)[1]]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("family", "cfg"), [("flux", 1.0), ("wan", 3.0)])
def test_same_skips_and_outputs_as_enable_cache(family, cfg, case):
    model, settings = twins.demo_model(family), BASE | CASES[case]
    latent = empty_latent(model)
    expected, blocks = reference(family, comfy.sample.prepare_noise(latent, 0), settings, cfg)
    patched = ApplyCacheDiT.execute(model, **settings)[0]
    ours = sample(
        patches.wrapped(patched, one_at_a_time, WrappersMP.CALC_COND_BATCH),
        STEPS,
        latent,
        positive=twins.conditioning(twins.PROMPT),
        negative=twins.conditioning(twins.EMPTY),
        cfg=cfg,
        sigmas=SIGMAS.clone(),
    )
    assert min(blocks) < max(blocks)
    assert [call["blocks_run"] for call in ours.calls] == blocks
    # A calibrator extrapolates the two networks' rounding, and CFG multiplies it. Wan measured
    # 2.5e-4 with TaylorSeer and 1.2e-4 with DMD, against 2.1e-5 with no calibrator.
    bound = 5e-4 if family == "wan" and "calibrator" in settings else 2e-4
    latent = model.model.process_latent_in(ours.latent)
    torch.testing.assert_close(latent, expected, rtol=0, atol=bound)
