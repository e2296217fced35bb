"""Kinds of device that this machine lacks, as modules with the functions that torch gives them."""

import time
from types import SimpleNamespace

import pytest
import torch

from slipstream.runtime import devices

MEMORY = {
    "mps": {"current_allocated_memory": lambda: 7},
    "xpu": {"max_memory_allocated": lambda _: 7, "reset_peak_memory_stats": lambda _: None},
}


@pytest.mark.parametrize("device", [torch.device("mps"), torch.device("xpu", 1)], ids=str)
def test_queued_work_is_timed_and_the_random_state_is_restored(device, monkeypatch):
    queued, generator = [], torch.Generator()
    module = SimpleNamespace(
        synchronize=lambda *_: time.sleep(queued.pop() if queued else 0),
        get_rng_state=lambda _: generator.get_state(),
        set_rng_state=lambda state, _: generator.set_state(state),
        **MEMORY[device.type],
    )
    monkeypatch.setattr(torch, device.type, module)
    clock = devices.Clock(device)
    start = clock.mark()
    queued.append(0.05)
    assert clock.milliseconds(start, clock.mark()) >= 50
    clock.note_memory()
    assert (clock.peak_memory(), clock.memory_kind) == (7, f"{device.type}_allocated")

    state, first = devices.random_state(device), torch.rand(3, generator=generator)
    after = generator.get_state()
    with devices.drawing_from(state):
        assert torch.rand(3, generator=generator).equal(first)
        torch.rand(3, generator=generator)
    assert generator.get_state().equal(after)


@pytest.mark.parametrize("is_built", [True, False])
def test_flash_attention_needs_a_build_that_has_it(is_built, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: is_built)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    assert devices.has_flash_attention(torch.device("cuda", 0), torch.bfloat16) == is_built
