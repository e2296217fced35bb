"""Auto Cache on the trained demo models, against holding the last velocity."""

import comfy.samplers
import numpy as np
import pytest
import torch
from comfy.patcher_extension import WrappersMP

from slipstream.harness.demo.standins import words
from support import patches
from support.diffusers_twins import conditioning, demo_model
from support.models import auto_cache, sample

PROMPTS = ["red ball grass", "blue box sand", "white ring slate", "yellow pyramid water"]
FORECAST = [n for n in comfy.samplers.SAMPLER_NAMES if "cfg_pp" not in n and n != "dpm_adaptive"]


def holding(model, evaluations, real):
    places, seen = set(np.linspace(0, evaluations - 1, real).round()), []

    def hold(executor, x, sigma, *args):
        if len(seen) not in places:
            seen.append(seen[-1])
            return x - float(sigma[0]) * seen[-1]
        denoised = executor(x, sigma, *args)
        seen.append((x - denoised) / float(sigma[0]))
        return denoised

    return patches.wrapped(model, hold, WrappersMP.PREDICT_NOISE)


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
    held = sample(
        holding(model, len(ours.calls), len(ours.calls) - ours.run["calls_reused"]), steps, **job
    )
    errors = [(r.latent - reference.latent).square().flatten(1).mean(1) for r in (held, ours)]
    return float(10 * (errors[0] / errors[1]).log10().mean())


@pytest.mark.parametrize("sampler", FORECAST)
def test_never_worse_than_holding(sampler):
    assert gain_over_holding(demo_model("flux"), sampler) > -0.01


@pytest.mark.parametrize("sampler", ["euler", "uni_pc"])
@pytest.mark.parametrize("amount", [0.05, 0.2])
def test_never_worse_than_holding_on_a_rough_model(sampler, amount):
    assert gain_over_holding(rough(demo_model("flux"), amount), sampler, 20, copies=2) > 0
