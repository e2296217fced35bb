"""What only a GPU can show. Run this folder alone: `pytest tests/gpu`."""

import warnings

import comfy.model_management
import pytest
import torch

from support import patches
from support.models import cache_dit, empty_latent, fresh_model, sample, teacache, timed

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.skipif(
        torch.cuda.is_available() and comfy.model_management.get_torch_device().type != "cuda",
        reason="ComfyUI is on the CPU in this process: run `pytest tests/gpu` alone",
    ),
]
caches = pytest.mark.parametrize("cached", [teacache, cache_dit])


@pytest.fixture(params=["flux", "wan"])
def model(request):
    return fresh_model(request.param)


def per_step(model, measure, steps=10, **job):
    values = []
    sample(model, steps, callback=lambda *_: values.append(measure()), **job)
    return torch.tensor(values)


def synchronisations_per_step(model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            return per_step(
                model, lambda: sum("synchroniz" in str(w.message) for w in caught)
            ).diff()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@caches
def test_a_cache_skips_and_is_exact_when_it_does_not(cached, model):
    plain, skipping = sample(model), sample(cached(model))
    assert sample(cached(model, 1e-9)).equals(plain)
    assert skipping.blocks == skipping.run["blocks_run"] < plain.blocks


@caches
def test_at_most_one_synchronisation_per_decision(cached, model):
    sample(cached(model))
    assert (synchronisations_per_step(cached(model)) - synchronisations_per_step(model)).max() == 1


def test_timing_does_not_synchronise_while_sampling(model):
    sample(model)
    assert torch.equal(synchronisations_per_step(timed(model)), synchronisations_per_step(model))


def test_gpu_work_lands_in_the_step_that_queued_it(model):
    cycles = iter([0, 0, 1_000_000_000, 0])

    def busy(executor, *args, **kwargs):
        result = executor(*args, **kwargs)
        torch.cuda._sleep(next(cycles))  # returns at once; the GPU spins for some 0.5 s
        return result

    sample(model)
    run = sample(timed(patches.wrapped(model, busy)), 4).run
    assert run["device"]["clock"] == "cuda_events"
    assert run["peak_memory"]["kind"] == "cuda_allocated"
    assert run["denoise_step_ms"][2] > 200 > run["denoise_step_ms"][3]


@caches
def test_cache_device_cpu_frees_the_vram_and_changes_nothing(cached, model):
    latent = empty_latent(model, side=128, frames=1)
    on_gpu, on_cpu = cached(model), cached(model, cache_device="cpu")
    assert sample(on_cpu, latent=latent).equals(sample(on_gpu, latent=latent))
    plain, with_gpu, with_cpu = (
        per_step(variant, torch.cuda.memory_allocated, latent=latent).max()
        for variant in (model, on_gpu, on_cpu)
    )
    assert with_cpu - plain < 0.2 * (with_gpu - plain)
