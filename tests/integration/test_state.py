"""No state outlives a run, stays on a shared model, or grows."""

import json
import subprocess
import sys
from pathlib import Path

import comfy.model_management
import pytest
import torch
from comfy_extras.nodes_easycache import EasyCacheNode, LazyCacheNode

from slipstream.harness.demo.sampling import random_text
from support.models import DEPTH, cache_dit, empty_latent, fresh_model, sample, teacache

pytestmark = pytest.mark.older_comfyui
FRESH_PROCESS = """
import json, sys, pathlib, torch
from slipstream.harness.library import import_comfyui
import_comfyui(pathlib.Path(sys.argv[1]), cpu=True)
sys.path.append(sys.argv[2])
from support.models import *
results = {}
for node in (teacache, cache_dit):
    for dtype in (torch.float32, torch.bfloat16):
        job = sample(node(fresh_model("wan", dtype)), seed=2, positive=sampling.random_text(9))
        results[f"{node.__name__} {dtype}"] = job.latent.tolist()
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def second_job_in_a_fresh_process(pytestconfig):
    folders = [pytestconfig.host.root, Path(__file__).parents[1]]
    output = subprocess.check_output([sys.executable, "-c", FRESH_PROCESS, *folders], text=True)
    return json.loads(output.splitlines()[-1])


@pytest.mark.slow
def test_second_job_equals_a_fresh_process(cached, wan, dtype, second_job_in_a_fresh_process):
    patched = cached(wan)
    sample(patched, seed=1)
    second = sample(patched, seed=2, positive=random_text(9))
    assert second.reused_steps
    expected = second_job_in_a_fresh_process[f"{cached.__name__} {dtype}"]
    assert torch.equal(second.latent, torch.tensor(expected))


def test_two_samplers_with_an_upscale_between(cached, flux, dtype):
    patched = cached(flux)
    upscaled = torch.nn.functional.interpolate(sample(patched).latent, scale_factor=2)
    second = sample(patched, latent=upscaled, denoise=0.6)
    assert second.reused_steps
    assert second.equals(sample(cached(fresh_model("flux", dtype)), latent=upscaled, denoise=0.6))


@pytest.mark.parametrize(
    "failure", [RuntimeError, comfy.model_management.InterruptProcessingException]
)
def test_a_run_after_a_failure_inside_the_blocks(cached, model, failure):
    armed = []

    def tripwire(args, extra):
        if armed and armed.pop():
            raise failure
        return extra["original_block"](args)

    model = model.clone()
    model.set_model_patch_replace(tripwire, "dit", "double_block", 1)
    patched = cached(model)
    expected = sample(patched)
    assert expected.reused_steps  # Otherwise there is no state that the failure could leave.
    armed += [True, False, False]
    with pytest.raises(failure):
        sample(patched, seed=7)
    assert sample(patched).equals(expected)


def test_the_loaders_own_model_stays_unpatched(cached, model):
    before = sample(model)
    modules = {name: set(vars(module)) for name, module in model.model.named_modules()}
    assert not sample(cached(model)).equals(before)
    after = sample(model)
    assert after.equals(before)
    assert (after.blocks, after.run) == (6 * DEPTH, None)
    assert modules == {name: set(vars(module)) for name, module in model.model.named_modules()}


def test_two_branches_keep_their_own_settings(cached, model):
    eager, off = cached(model), cached(model, 0.0)
    first = sample(eager)
    assert first.blocks < sample(off).blocks == 6 * DEPTH
    assert sample(eager).equals(first)


@pytest.mark.parametrize(("earlier", "later"), [(teacache, cache_dit), (cache_dit, teacache)])
def test_the_later_of_two_caches_wins_and_says_so(model, earlier, later):
    both = sample(later(earlier(model)))
    assert both.equals(sample(later(model)))
    assert both.reused_steps
    assert f"replaced the {sample(earlier(model)).run['cache']['name']}" in both.message


@pytest.mark.parametrize("node", [EasyCacheNode, LazyCacheNode])
def test_the_later_wins_against_cores_caches_too(cached, wan, node):
    def core(model):
        return node.execute(model, 3.0, 0.0, 1.0, False)[0]

    name = node.__name__.removesuffix("Node")
    ours = sample(cached(core(wan)), 10)
    assert ours.equals(sample(cached(wan), 10))
    assert f"replaced the {name}" in ours.message
    theirs = sample(core(cached(wan)), 10)
    assert theirs.equals(sample(core(wan), 10))
    assert f"a later node put {name}" in theirs.message
    assert theirs.blocks == theirs.run["blocks_run"] == (10 - len(theirs.reused_steps)) * DEPTH < 40


def test_two_experts_skip_apart_on_every_queue(cached, dtype):
    high, low = (cached(fresh_model("wan22_i2v", dtype, seed)) for seed in (1, 2))
    image = {"concat_latent_image": torch.ones(1, 16, 2, 8, 8)}
    job = {"positive": random_text(1, **image), "negative": random_text(2, **image), "cfg": 3.5}

    def queue():
        first = sample(high, 10, empty_latent(high), last_step=5, **job)
        return first, sample(low, 10, first.latent, start_step=5, disable_noise=True, **job)

    for once, again in zip(queue(), queue(), strict=True):
        assert len(once.run["steps"]) == 5
        assert once.reused_steps[0] == 2
        assert again.reused_steps == once.reused_steps
        assert again.equals(once)
