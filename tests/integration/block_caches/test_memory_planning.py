"""ComfyUI leaves room for what a method will hold."""

import gc

import comfy.model_management
import numpy as np
import pytest
import torch

from slipstream.cache_backends.profiles import bands
from support import patches
from support.models import (
    auto_cache,
    cache_dit,
    cached_tensors,
    empty_latent,
    learning,
    sample,
    shared_model,
    teacache,
)
from support.zoo import ZOO, job_for, specimen_model


@pytest.fixture
def planned(monkeypatch):
    """The least memory that ComfyUI keeps free for each run."""
    amounts, load = [], comfy.model_management.load_models_gpu

    def watch(*args, **kwargs):
        amounts.append(kwargs["minimum_memory_required"])
        return load(*args, **kwargs)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", watch)
    return amounts


def storage_bytes(tensors):
    storages = (getattr(tensor, "held", tensor).untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def cached_bytes():
    return storage_bytes(cached_tensors())


@pytest.mark.parametrize("name", ZOO)
def test_the_estimate_covers_what_is_held(cached, name):
    held = []

    def measure(step, *_):
        held.append(cached_bytes() if step == 2 else 0)

    job = job_for(name)
    if name == "Z-Image":  # it pads to 32 tokens, which only a tiny picture would notice
        job["latent"] = empty_latent(specimen_model(name), side=32)
    run = sample(cached(specimen_model(name)), 3, cfg=3, callback=measure, **job).run
    room = run["cache"]["memory"]
    assert max(held) <= room["reserved_bytes"]
    # It errs upwards: HuMo's audio layers outweigh a tiny block, and Cosmos hides its patch size.
    assert name in ("Wan HuMo", "Cosmos Predict2") or room["cache_bytes"] <= 2 * max(held)


@pytest.mark.parametrize("calibrator", ["none", "taylorseer", "foca", "dmd"])
def test_comfyui_plans_for_it(planned, calibrator):
    model, held = shared_model("wan"), []
    latent = empty_latent(model, batch=2, side=16)
    sample(model, 1, latent)
    patched = cache_dit(model, 1e-9, calibrator=calibrator)
    run = sample(patched, 10, latent, callback=lambda *_: held.append(cached_bytes())).run
    assert planned[1] - planned[0] == pytest.approx(run["cache"]["memory"]["reserved_bytes"])
    assert max(held) <= run["cache"]["memory"]["cache_bytes"] <= 1.1 * max(held)


def test_a_cache_that_is_off_or_on_the_cpu_takes_less(planned):
    model = shared_model("flux")
    for patched in (
        model,
        teacache(model, 0.0),
        teacache(model, cache_device="cpu"),
        teacache(model),
    ):
        sample(patched, 1)
    plain, off, on_cpu, on_device = planned
    assert plain == off < on_cpu < on_device


def test_auto_moves_to_the_cpu_where_the_device_is_too_small(cached, monkeypatch):
    model = shared_model("wan")
    roomy = sample(cached(model))
    assert roomy.run["cache"]["memory"]["cache_device"] == "default"
    latent = list(empty_latent(model).shape)
    sampling = model.model.memory_required(latent) + comfy.model_management.extra_reserved_memory()
    small = sampling + roomy.run["cache"]["memory"]["cache_bytes"]
    monkeypatch.setattr(comfy.model_management, "get_total_memory", lambda *_: small)
    tight = sample(cached(model))
    assert tight.run["cache"]["memory"]["cache_device"] == "cpu"
    assert "stayed on the CPU, to spare VRAM" in tight.message
    assert tight.equals(roomy)


@pytest.mark.usefixtures("profiles")
@pytest.mark.parametrize(
    "sampler", ["euler", pytest.param("heun", marks=pytest.mark.thorough), "euler_cfg_pp"]
)
def test_comfyui_plans_for_the_latents_of_auto_cache_and_of_learning(planned, sampler, monkeypatch):
    monkeypatch.setattr(bands, "SAMPLE_SIZE", 9)  # Learning keeps its samples in RAM.
    model = shared_model("flux")
    latent, job = empty_latent(model, side=10), {"sampler": sampler, "steps": 30}

    def reserved_and_held(patched, seed):
        held = []

        def measure(executor, *args, **kwargs):
            tensors = [o for o in gc.get_objects() if isinstance(o, torch.Tensor) and o.numel()]
            held.append(storage_bytes(t for t in tensors if t.numel() % latent.numel() == 0))
            return executor(*args, **kwargs)

        gc.freeze()
        sample(patches.wrapped(patched, measure), latent=latent, seed=seed, **job)
        return np.array([planned[-1], max(held)])

    plain = reserved_and_held(model, 0)
    for seed, profile in enumerate(("", None, "p")):
        patched = learning(model) if profile is None else auto_cache(model, 2, profile)
        reserved, held = reserved_and_held(patched, seed) - plain
        assert latent.nbytes < held <= reserved <= 2 * held + 24 * latent.nbytes
