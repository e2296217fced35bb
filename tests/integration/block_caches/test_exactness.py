"""A skip restores what the blocks gave, and other nodes' patches survive."""

from functools import cache

import pytest
import torch
from comfy.patcher_extension import WrappersMP

from slipstream.harness.demo.sampling import random_text
from support import patches
from support.models import DEPTH, NETWORKS, cache_dit, empty_latent, sample, shared_model

pytestmark = pytest.mark.older_comfyui
# input + (output - input) rounds twice, and bf16 keeps 8 bits.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 3e-2}
VACE = {
    "vace_frames": [patches.seeded(1, 32, 2, 8, 8, seed=i) for i in (1, 2)],
    "vace_strength": [1.0, 0.7],
}
KONTEXT = {"reference_latents": [patches.seeded(1, 16, 6, 6)]}
JOBS = {kind: (kind, {}) for kind in NETWORKS} | {
    "kontext": ("flux", KONTEXT),
    "controlnet": ("flux", {"control": patches.FixedControl()}),
    "vace_with_frames": ("vace", VACE),
}


def assert_skips_restore(patched, dtype, **job):
    patched, answers = patches.frozen_input(patched)
    assert sample(patched, **job).reused_steps[:2] == [2, 3]
    for answer in answers[2:]:
        torch.testing.assert_close(answer, answers[1], rtol=0, atol=TOLERANCE[dtype])


@pytest.mark.parametrize("job", JOBS)
def test_a_skip_on_an_unchanged_input_equals_the_plain_model(cached, dtype, job):
    kind, extras = JOBS[job]
    assert_skips_restore(
        cached(shared_model(kind, dtype)), dtype, positive=random_text(1, **extras)
    )


@pytest.mark.parametrize(("first", "last"), [(1, 1), (1, 2), (2, 0), (2, 1), (3, 0)])
@pytest.mark.parametrize("job", ["controlnet", "vace_with_frames"])
def test_every_span_counts_additions_between_blocks_once(job, first, last):
    kind, extras = JOBS[job]
    patched = cache_dit(shared_model(kind), Fn=first, Bn=last)
    assert_skips_restore(patched, torch.float32, positive=random_text(1, **extras))


def test_a_skip_with_per_frame_timesteps(cached, dtype):
    model = shared_model("wan22_5b", dtype)
    mask = torch.ones_like(empty_latent(model))[:, :1]
    mask[:, :, 0] = 0
    assert_skips_restore(cached(model), dtype, noise_mask=mask)


@cache
def plain_and_patched(model, patch):
    return sample(model, 4), sample(patch(model), 4)


@pytest.mark.thorough(dtype=torch.bfloat16, model="wan")
@pytest.mark.thorough(dtype=torch.bfloat16, ours_first=False)
@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize(
    "patch", [patches.block_patch, patches.attention_override, patches.unet_wrapper, patches.lora]
)
def test_other_patches_survive(cached, model, patch, ours_first):
    def both(threshold):
        return patch(cached(model, *threshold)) if ours_first else cached(patch(model), *threshold)

    plain, expected = plain_and_patched(model, patch)
    assert sample(both([0.0]), 4).equals(expected)
    assert sample(both([1e-9]), 4).equals(expected)
    skipping = sample(both([]), 4)
    assert skipping.reused_steps
    assert skipping.error(sample(cached(model), 4)) > 0.5 * expected.error(plain) > 0


@pytest.mark.thorough(dtype=torch.bfloat16, job="vace_with_frames")
@pytest.mark.parametrize("job", ["controlnet", "vace_with_frames", "kontext"])
def test_conditioning_between_blocks_survives(cached, dtype, job):
    kind, extras = JOBS[job]
    model, positive = shared_model(kind, dtype), random_text(1, **extras)
    expected = sample(model, positive=positive)
    assert sample(cached(model, 0.0), positive=positive).equals(expected)
    skipping = sample(cached(model), positive=positive)
    assert skipping.reused_steps
    assert not skipping.equals(sample(cached(model)))


def test_a_keyword_we_have_never_heard_of_arrives(cached, model):
    arrived = []

    def add_keyword(executor, *args, **kwargs):
        return executor(*args, from_the_future=7, **kwargs)

    def receive(executor, *args, **kwargs):
        arrived.append(kwargs["from_the_future"])
        return executor(*args, **kwargs)

    model = patches.wrapped(
        patches.wrapped(model, add_keyword), receive, WrappersMP.DIFFUSION_MODEL
    )
    assert sample(cached(model)).blocks < 6 * DEPTH
    assert arrived == [7] * 6


def test_keeping_tensors_on_the_cpu_changes_nothing(cached, model):
    on_the_cpu = sample(cached(model, cache_device="cpu"))
    assert on_the_cpu.reused_steps
    assert on_the_cpu.equals(sample(cached(model)))
