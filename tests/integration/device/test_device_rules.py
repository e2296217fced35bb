"""What only a device other than the CPU can show: its waits, its random state and its memory."""

import warnings
from contextlib import contextmanager

import comfy.model_management
import pytest
import torch
from comfy.patcher_extension import WrappersMP

from slipstream.cache_backends.auto.debt import RecentDebt
from slipstream.cache_backends.profiles.bands import Bands
from slipstream.harness.demo import architectures, sampling
from slipstream.nodes.measure_fidelity import MeasureFidelity
from slipstream.runtime.blocks import hooks
from slipstream.runtime.methods.forecasting.requests import GuiderRequest
from support import patches
from support.models import (
    auto_cache,
    cache_dit,
    cached_tensors,
    empty_latent,
    learn,
    learning,
    sample,
    shared_model,
    teacache,
    timed,
)

pytestmark = [
    pytest.mark.devices("second", "cuda"),
    pytest.mark.usefixtures("profiles"),
    pytest.mark.second_device,
]
DEVICE, STEPS = comfy.model_management.get_torch_device(), 12


def with_profile(model, **job):
    learn(model, STEPS, queues=1, **job)
    return auto_cache(model, 3, "p")


def measured(model):
    return MeasureFidelity.execute(model)[0]


@contextmanager
def waits_for_the_device():
    """Gives a function that counts them so far."""
    if DEVICE.type != "cuda":
        from support.second_device import waits

        yield lambda: len(waits)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("synchroniz" in str(warning.message) for warning in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def per_step(model, measure, **job):
    values = []
    sample(model, STEPS, callback=lambda *_: values.append(measure()), **job)
    return torch.tensor(values)


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize(
    ("method", "most"),
    [
        (timed, 0),
        (measured, 0),
        (teacache, 1),
        (cache_dit, 1),
        (auto_cache, 3),  # It reads the sigma, the guider's mix, and how far its forecast missed.
        (with_profile, 3),
        (learning, 3),  # It reads a sample of the velocity in place of a miss.
    ],
)
def test_the_waits_in_an_evaluation_do_not_grow_with_the_blocks(method, most, blocks):
    torch.manual_seed(0)
    model = sampling.loaded(architectures.flux(double=blocks, single=blocks))
    patched = method(model)
    with waits_for_the_device() as count:
        plain, ours = (per_step(each, count).diff() for each in (model, patched))
    assert (ours - plain).max() == most


@pytest.mark.parametrize(
    ("method", "owner", "name"),
    [
        (auto_cache, RecentDebt, "forecast"),
        (with_profile, Bands, "join"),
        (learning, GuiderRequest, "compute"),
        (teacache, hooks, "_plus"),
        (cache_dit, hooks, "_plus"),
    ],
)
def test_a_tensor_that_is_left_on_the_cpu_fails(method, owner, name, monkeypatch):
    """This shows that the other tests, when they run on this device, would notice one."""
    patched, function = method(shared_model("flux")), getattr(owner, name)
    sample(patched, STEPS)
    monkeypatch.setattr(owner, name, lambda *args: function(*args).cpu())
    with pytest.raises(RuntimeError, match="same device"):
        sample(patched, STEPS, seed=1)


def test_measure_fidelitys_two_runs_draw_the_same_noise_on_the_device():
    def noisy(executor, guider, sigmas, arguments, callback, noise, *rest):
        return executor(guider, sigmas, arguments, callback, noise + torch.randn_like(noise), *rest)

    model = measured(cache_dit(shared_model("flux"), 1e-9))
    result = sample(patches.wrapped(model, noisy, WrappersMP.SAMPLER_SAMPLE))
    assert "the pictures are equal" in result.run["fidelity"]["message"]
    assert result.run["device"]["clock"] == f"{DEVICE.type}_events"


def test_cache_device_cpu_keeps_nothing_on_the_device_and_changes_nothing(cached, wan):
    def kept_on_the_device():
        return sum(tensor.numel() for tensor in cached_tensors() if tensor.device == DEVICE)

    on_device, on_cpu = cached(wan), cached(wan, cache_device="cpu")
    assert sample(on_cpu).equals(sample(on_device))
    offloaded, resident = (per_step(m, kept_on_the_device).max() for m in (on_cpu, on_device))
    assert offloaded < 0.2 * resident


@pytest.mark.devices("cuda")
def test_cache_device_cpu_frees_the_vram(cached, model):
    latent = empty_latent(model, side=128, frames=1)
    plain, on_gpu, on_cpu = (
        per_step(variant, torch.cuda.memory_allocated, latent=latent).max()
        for variant in (model, cached(model), cached(model, cache_device="cpu"))
    )
    assert on_cpu - plain < 0.2 * (on_gpu - plain)


@pytest.mark.devices("cuda")
def test_gpu_work_lands_in_the_step_that_queued_it(model):
    cycles = iter([0, 0, 1_000_000_000, 0])

    def busy(executor, *args, **kwargs):
        result = executor(*args, **kwargs)
        torch.cuda._sleep(next(cycles))  # It returns at once, and the GPU spins for some 0.5 s.
        return result

    sample(model)
    run = sample(timed(patches.wrapped(model, busy)), 4).run
    assert run["peak_memory"]["kind"] == "cuda_allocated"
    assert run["denoise_step_ms"][2] > 200 > run["denoise_step_ms"][3]
