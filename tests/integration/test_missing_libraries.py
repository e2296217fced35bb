"""Hosts that a library cannot serve. tests/environments has the ones that can be built here."""

import sys
from dataclasses import replace
from importlib import metadata
from types import SimpleNamespace

import comfy.model_management
import pytest
import torch

from slipstream.runtime.blocks.memory import free_sampling_memory
from slipstream.runtime.libraries import CACHE_DIT
from support.models import cache_dit, shared_model
from support.workers.loading import spread


def test_a_torch_without_distributed_is_named_and_an_update_is_advised(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match=r"needs torch\.distributed") as error:
        CACHE_DIT.load("Apply Cache-DiT")
    assert "pip" not in str(error.value) and "Update torch" in str(error.value)


def test_an_old_torch_is_named_and_no_command_replaces_it():
    with pytest.raises(RuntimeError, match="needs torch 99 or newer") as error:
        replace(CACHE_DIT, least_torch="99").load("Apply Cache-DiT")
    assert "pip" not in str(error.value)


def test_a_library_that_fails_to_load_gives_its_own_error(monkeypatch, tmp_path):
    (tmp_path / "broken.py").write_text("raise AttributeError('no such kernel')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match=r"(?s)AttributeError: no such kernel.* torch==2"):
        replace(CACHE_DIT, module="broken").load("Apply Cache-DiT")


def test_dmd_is_refused_on_apples_gpus():
    model = shared_model("flux").clone()
    model.load_device = torch.device("mps")
    with pytest.raises(ValueError, match="float64, which this device lacks"):
        cache_dit(model, calibrator="dmd")


def test_ray_without_ray_gives_the_command(monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version(name.replace("ray", "no such")))
    with pytest.raises(RuntimeError, match=r'(?s)not installed.*pip install "ray>=2.52" torch=='):
        spread("wan", "ray")


def test_comfyui_says_where_there_is_no_float64(monkeypatch):
    monkeypatch.setattr(comfy.model_management, "supports_fp64", lambda _: False, raising=False)
    with pytest.raises(ValueError, match="float64, which this device lacks"):
        cache_dit(shared_model("flux"), calibrator="dmd")


def test_prefetching_ends_before_its_buffers_are_reset(monkeypatch):
    done = []
    prefetching = SimpleNamespace(cleanup_prefetch_queues=lambda: done.append("prefetch"))
    monkeypatch.setitem(sys.modules, "comfy.model_prefetch", prefetching)
    monkeypatch.setattr(comfy.model_management, "reset_cast_buffers", lambda: done.append("reset"))
    free_sampling_memory()
    assert done == ["prefetch", "reset"]
