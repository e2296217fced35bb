"""Memory management, traffic, refusals and messages."""

import gc
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import comfy.hooks
import comfy.model_management
import folder_paths
import psutil
import pytest
import torch
from comfy_extras.nodes_torch_compile import TorchCompileModel
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from slipstream.harness.benchmarks.parallel.subjects import latent_of
from slipstream.harness.demo.sampling import random_text
from slipstream.nodes.parallel.sequence_parallel_loader import SequenceParallelLoader
from slipstream.runtime.parallel.host.arrangement import Settings
from slipstream.runtime.parallel.host.pool import Pool
from slipstream.runtime.parallel.host.proxy import load_in_workers
from slipstream.runtime.parallel.host.workers import LEAST_LOADING_SECONDS
from slipstream.runtime.parallel.transport.child import Channel
from slipstream.runtime.parallel.worker.worker import Worker
from support import patches
from support.graphs import ended
from support.models import cache_dit, empty_latent, sample
from support.workers import in_workers
from support.workers.loading import (
    alone,
    assert_close,
    model_file,
    processes_of,
    spread,
    workers_of,
)
from support.zoo import SpecimenFile


def test_auto_on_one_device_loads_plainly_and_says_so():
    before = workers_of()
    result = SequenceParallelLoader.execute(model_file("flux").name)
    assert "Loaded plainly" in result.ui["slipstream_note"][0]
    assert sample(result[0]).equals(sample(alone("flux")))
    assert set(workers_of()) <= set(before)


def test_workers_end_with_their_last_model(monkeypatch):
    monkeypatch.setattr(Pool, "_by_devices", weakref.WeakValueDictionary())  # not the fixtures'
    before = set(workers_of())
    model = spread("wan")
    started = set(workers_of()) - before
    assert sample(model, 2).run["parallel"]["layout"] == "Ring 2"
    del model
    gc.collect()
    assert len(started) == 2
    assert psutil.wait_procs(started, 10)[1] == []


def test_the_host_holds_no_weights_and_unloading_reaches_the_workers(two):
    model = spread("flux")
    assert all(weight.is_meta for weight in model.model.diffusion_model.parameters())
    first = sample(patches.lora(model))
    assert model.loaded_size() > 0.99 * model.model_size() > 0.99 * alone("flux").model_size() - 1
    comfy.model_management.unload_all_models()
    assert model.loaded_size() == 0
    hidden = model_file("flux").rename(model_file("flux").with_suffix(".hidden"))
    try:  # the workers have let go of the weights, so they need the file again
        with pytest.raises(RuntimeError, match=r"rank . \(cpu\) failed: FileNotFound"):
            sample(model)
    finally:
        hidden.rename(model_file("flux"))
    assert sample(patches.lora(model)).equals(first)


def test_the_workers_make_room_when_comfyui_asks(two):
    model = spread("flux")
    expected, size = sample(model), model.loaded_size()
    (held,) = (h for h in comfy.model_management.current_loaded_models if h.model.is_clone(model))
    assert not held.model_unload(size // 3)  # a part was enough
    assert 0 < model.loaded_size() <= size - size // 3
    assert sample(model).equals(expected)


def test_what_does_not_change_is_sent_once(two, monkeypatch):
    sizes, send = [], Channel.submit
    monkeypatch.setattr(
        Channel, "submit", lambda self, data: sizes.append(len(data)) or send(self, data)
    )
    model = spread("vace")
    sample(model, 6, empty_latent(model, side=32), positive=random_text(1, 4096))
    latent_bytes = empty_latent(model, side=32).nbytes
    assert sum(size > 1.2 * latent_bytes for size in sizes) == 2  # one call, to two ranks
    assert sum(size > latent_bytes for size in sizes) == 12


def test_the_report_has_the_communication_and_warns_of_a_short_sequence(two):
    run = sample(spread("wan", layout="ulysses"), latent=torch.zeros(1, 16, 1, 4, 4)).run
    assert all(0 < step["communication_share"] <= 1 for step in run["steps"])
    assert all(peak > 0 for peak in run["parallel"]["peak_memory_bytes"])
    share, message = run["parallel"]["communication_share"], run["parallel"]["message"]
    assert f"spent {share:.0%} of the time communicating" in message
    assert "Warning: the sequence is too short to gain: each device has 2 tokens" in message


def object_patch(model):
    model = model.clone()
    model.add_object_patch("diffusion_model.blocks.0.norm1", torch.nn.Identity())
    return model


def weight_patch_with_code(model):
    model = model.clone()
    model.add_patches(
        {("diffusion_model.head.modulation", None, lambda w: w): (torch.ones(1, 2, 128),)}
    )
    return model


def between_blocks(model):
    model = model.clone()
    model.set_model_patch(lambda args: args, "double_block")
    return model


@pytest.mark.parametrize(
    ("patch", "name"),
    [
        (patches.block_patch, "block patch block_patch.<locals>.scaled"),
        (between_blocks, "'double_block' patch"),
        (patches.attention_override, "optimized_attention_override"),
        (object_patch, "diffusion_model.blocks.0.norm1"),
        (weight_patch_with_code, "weight patch that holds code"),
        (lambda model: TorchCompileModel.execute(model, "cudagraphs")[0], "CUDA graphs"),
        (
            lambda model: model.model.diffusion_model.head.modulation.sum(),
            "the weight diffusion_model.head.modulation",
        ),
        (lambda model: cache_dit(model, calibrator="dmd"), "dmd"),
        (lambda model: model.get_key_patches(), "merging"),
    ],
)
def test_what_cannot_reach_the_workers_is_refused_by_name(two, patch, name):
    model = spread("wan")
    with pytest.raises(ValueError, match=f"Sequence-Parallel Loader cannot work with .*{name}"):
        sample(patch(model))
    assert_close(sample(model), sample(alone("wan")))


def test_a_hook_lora_is_refused(two):
    weights = {"diffusion_model.head.head.diff": torch.ones(64, 128)}
    hooks = comfy.hooks.create_hook_lora(weights, 1.0, 0.0)
    model = spread("wan")
    with pytest.raises(ValueError, match="hook LoRAs"):
        sample(model, positive=random_text(1, hooks=hooks))
    assert_close(sample(model), sample(alone("wan")))


def test_a_wrapper_in_the_host_still_works(two):
    assert_close(
        sample(patches.unet_wrapper(spread("wan"))), sample(patches.unet_wrapper(alone("wan")))
    )


def test_an_unsupported_model_is_named(two):
    with pytest.raises(ValueError, match=r"does not support this model \(SD3\). It supports FLUX"):
        load_in_workers(
            SpecimenFile("specimen", {"name": "SD3, SD3.5"}), ("cpu", "cpu"), Settings()
        )


def test_an_all_in_one_checkpoint(two, tmp_path, monkeypatch):
    monkeypatch.setitem(
        folder_paths.folder_names_and_paths, "checkpoints", ([str(tmp_path)], {".safetensors"})
    )
    weights = {f"model.diffusion_model.{k}": v for k, v in load_file(model_file("ltx2")).items()}
    weights["vae.decoder.conv_in.weight"] = torch.zeros(4, 4)
    save_file(
        weights, tmp_path / "whole.safetensors", safe_open(model_file("ltx2"), "pt").metadata()
    )
    assert "whole.safetensors" in SequenceParallelLoader.define_schema().inputs[0].options
    ours = SequenceParallelLoader.execute("whole.safetensors", devices=two)[0]
    latent = latent_of("LTX-2", 48)
    assert_close(sample(ours, 2, latent), sample(alone("ltx2"), 2, latent))


def test_cfg_parallel_on_two_devices_needs_no_process_group(two):
    model = spread("wan", cfg_parallel=True)
    model.model.remote.workers.close()  # earlier tests have made groups in these
    assert_close(sample(model, 2, cfg=2.0), sample(alone("wan"), 2, cfg=2.0))
    assert model.model.remote.workers.run(in_workers.has_process_group, 60) == [False, False]


def test_a_worker_that_froze_before_a_cancel_is_replaced_within_the_timeout(two):
    model = spread("wan", timeout=2)
    expected, frozen = sample(model, 2), model.model.remote.workers.executor._processes[1]

    def freeze_and_cancel(*_):
        psutil.Process(frozen._process.pid).suspend()
        threading.Timer(0.5, comfy.model_management.interrupt_current_processing).start()

    with pytest.raises(comfy.model_management.InterruptProcessingException):
        sample(model, 2, callback=freeze_and_cancel)
    started = time.monotonic()
    with pytest.raises(RuntimeError, match=r"rank 1 \(cpu\) gave no answer within [25] s"):
        sample(model, 2)
    assert time.monotonic() - started < LEAST_LOADING_SECONDS / 10
    assert not frozen.is_alive()
    assert sample(model, 2).equals(expected)


def test_a_worker_that_freezes_in_mid_run_fails_one_run(two):
    model = spread("wan", timeout=2)
    expected, workers = sample(model, 2), processes_of(model)
    with pytest.raises(RuntimeError, match=r"no answer within [25] s"):
        sample(model, 2, callback=lambda *_: workers[1].suspend())
    assert ended(workers)
    assert sample(model, 2).equals(expected)


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's memory")
def test_a_worker_out_of_memory_fails_one_run(two):
    model = spread("flux")
    model.model.remote.workers.close()  # Workers that have run other tests hold spare memory.
    expected, worker = sample(model, 2), processes_of(model)[1]
    worker.rlimit(psutil.RLIMIT_AS, [worker.memory_info().vms + 50_000_000] * 2)
    with pytest.raises(RuntimeError, match=r"rank . \(cpu\) .*memory"):
        sample(model, 1, empty_latent(model, batch=1024, side=16))
    assert sample(model, 2).equals(expected)


def test_a_command_that_failed_unwatched_fails_the_next_one(two):
    model = spread("wan")
    workers = model.model.remote.workers
    workers.submit(partial(Worker.patch, model=-1, patches={}, compute_dtype=None), 60)
    with pytest.raises(RuntimeError, match="failed: KeyError"):
        workers.run(partial(Worker.end_run, model=-1), 60)


def test_both_lanes_name_the_rank_that_failed_first(two):
    workers = spread("wan", cfg_parallel=True).model.remote.workers
    workers.run(in_workers.has_process_group, 60)
    with ThreadPoolExecutor(1) as lane:
        other = lane.submit(workers.run, in_workers.compute_for_a_minute, 90, [0])
        with pytest.raises(RuntimeError, match=r"rank 1 \(cpu\) failed: KeyError"):
            workers.run(partial(Worker.patch, model=-1, patches={}, compute_dtype=None), 60, [1])
        assert "rank 1 (cpu) failed: KeyError" in str(other.exception())
