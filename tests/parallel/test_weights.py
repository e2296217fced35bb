"""Each way of holding the weights, with quantised files, LoRAs and too little memory."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import cache, partial

import comfy.model_management
import nodes
import pytest
import torch
from comfy.patcher_extension import WrappersMP

from slipstream.nodes.parallel.sequence_parallel_loader import SequenceParallelLoader
from slipstream.runtime.parallel.host.remote import RemoteModel
from slipstream.runtime.parallel.messages import Memory
from support import patches
from support.models import auto_cache, cache_dit, empty_latent, sample, teacache
from support.workers import in_workers
from support.workers.loading import FOLDER, alone, assert_close, model_file, spread
from support.workers.quantised import expanded_file, quantised_file

pytestmark = pytest.mark.usefixtures("two")
MODES = ["replicated", "sharded", "tensor_parallel"]


@pytest.fixture(autouse=True)
def _as_comfyui_runs_nodes():
    with torch.inference_mode():
        yield


def job(model, steps=2, **options):
    return sample(model, steps, empty_latent(model, side=10, frames=3), **{"cfg": 2.0, **options})


def loaded(path, devices="cpu,cpu", **options):
    return SequenceParallelLoader.execute(path.name, devices=devices, **options)[0]


def assert_same_as_loras_change(ours, theirs):
    plain = job(ours)
    assert_close(plain, job(theirs))
    for strength in (1.0, 0.3):
        with_lora = job(patches.lora(ours, strength))
        assert with_lora.error(plain) > 1e-4
        assert_close(with_lora, job(patches.lora(theirs, strength)))
    assert job(ours).equals(plain)


@pytest.mark.parametrize("weights", MODES)
@pytest.mark.parametrize("storage", ["fp32", "fp8", "scaled fp8", "weight_dtype fp8"])
@pytest.mark.parametrize(
    "kind", [pytest.param("flux_3_heads", marks=pytest.mark.thorough), "wan_2_heads"]
)
def test_fp8_and_loras(kind, storage, weights):
    path = quantised_file(kind, storage) if storage in ("fp8", "scaled fp8") else model_file(kind)
    dtype = "fp8_e4m3fn" if storage.startswith("weight") else "default"
    ours = loaded(path, weight_dtype=dtype, weights=weights)
    assert_same_as_loras_change(ours, nodes.UNETLoader().load_unet(path.name, dtype)[0])


@pytest.mark.thorough
@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL's reproducible mode")
def test_int8_equals_one_process_where_kernels_are_reproducible(request):
    if os.environ.get("MKL_CBWR") != "AUTO,STRICT":  # MKL reads it once a process
        command = [sys.executable, "-m", "pytest", "--thorough", request.node.nodeid]
        command.append(f"--comfyui={request.config.host.root}")
        environment = {**os.environ, "MKL_CBWR": "AUTO,STRICT"}
        subprocess.run(command, cwd=request.config.rootpath, env=environment, check=True)
        return
    path = quantised_file("wan_2_heads", "int8")
    theirs = nodes.UNETLoader().load_unet(path.name, "default")[0]
    for weights in ("replicated", "sharded"):
        assert_same_as_loras_change(loaded(path, weights=weights, layout="ulysses"), theirs)


def with_the_last_bit_changed(executor, x, *args, **kwargs):
    return executor(x.nextafter(2 * x), *args, **kwargs)


LORAS = (lambda model: model, patches.lora, partial(patches.lora, strength=0.3))


@cache
def int8_in_one_process(patch):
    """Returns the result, and twice what a change of the input's last bit does to it."""
    path = quantised_file("wan_2_heads", "int8")
    model = patch(nodes.UNETLoader().load_unet(path.name, "default")[0])
    expected = job(model)
    return expected, 2 * job(patches.wrapped(model, with_the_last_bit_changed)).error(expected)


@pytest.mark.parametrize(
    "options",
    [{"layout": "ulysses"}, {"layout": "ulysses", "weights": "sharded"}, {"cfg_parallel": True}],
    ids=str,
)
def test_int8_differs_only_as_one_process_does_from_itself(options):
    """Rounding activations magnifies a last bit, and that bit depends on the CPU's kernels."""
    ours, results = loaded(quantised_file("wan_2_heads", "int8"), **options), []
    for patch in LORAS:
        result, (expected, bound) = job(patch(ours)), int8_in_one_process(patch)
        assert result.error(expected) < bound
        assert all(other.error(expected) > bound for other in results)  # a lost LoRA would show
        results.append(result)
    assert job(ours).equals(results[0])


@pytest.mark.thorough(kind="flux_3_heads", storage="Q8_0")
@pytest.mark.thorough(kind="wan_2_heads", storage="Q4_0")
@pytest.mark.parametrize("weights", ["replicated", "sharded"])
@pytest.mark.parametrize("storage", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("kind", ["flux_3_heads", "wan_2_heads"])
def test_gguf_in_workers_stays_quantised(kind, storage, weights):
    path = quantised_file(kind, storage)
    ours = loaded(path, weights=weights)
    assert_same_as_loras_change(ours, loaded(path, "auto"))
    assert ours.loaded_size() < (0.85 if weights == "sharded" else 1.01) * path.stat().st_size


@pytest.mark.parametrize("storage", ["Q8_0", "Q4_0", "Q4_1"])
@pytest.mark.parametrize("kind", ["flux_3_heads", "wan_2_heads"])
def test_gguf_gives_what_its_expanded_weights_give(kind, storage):
    path = quantised_file(kind, storage)
    expanded = nodes.UNETLoader().load_unet(expanded_file(path).name, "default")[0]
    for patch in (lambda model: model, patches.lora):
        # The kernels expand in fp16, and the package in fp32.
        assert job(patch(loaded(path, "auto"))).error(job(patch(expanded))) < 2e-4
    assert path.name in SequenceParallelLoader.define_schema().inputs[0].options


@pytest.mark.parametrize("kept", [0, 3, 100, 0.5])
def test_a_gguf_file_that_was_cut_off(kept):
    whole, path = quantised_file("wan_2_heads", "Q8_0").read_bytes(), FOLDER / "cut.gguf"
    path.write_bytes(whole[: kept if kept != 0.5 else len(whole) // 2])
    with pytest.raises(ValueError, match=r"cut\.gguf is no whole GGUF file"):
        loaded(path, "auto")


@pytest.mark.parametrize("weights", MODES[1:])
@pytest.mark.parametrize("cached", [cache_dit, auto_cache])
def test_caches(cached, weights):
    ours, expected = (
        job(cached(m), 8) for m in (spread("wan_2_heads", weights=weights), alone("wan_2_heads"))
    )
    assert ours.reused_steps == expected.reused_steps != []
    assert_close(ours, expected)


@pytest.mark.parametrize(
    ("weights", "layout"), [("sharded", "Ulysses"), ("tensor_parallel", "Tensor")]
)
def test_cfg_parallel(four, weights, layout):
    ours = spread("wan_2_heads", four, weights=weights, cfg_parallel=True)
    assert job(ours).run["parallel"]["layout"] == f"CFG 2 x {layout} 2"
    for cfg in (2.0, 1.0):
        assert_close(
            job(patches.lora(ours), cfg=cfg), job(patches.lora(alone("wan_2_heads")), cfg=cfg)
        )


@pytest.mark.parametrize("cached", [teacache, cache_dit])
def test_a_skipped_block_gathers_nothing_and_the_next_is_gathered_ahead(cached):
    model = cached(spread("wan", weights="sharded"))
    job(model)
    run = partial(model.model.remote.workers.run, timeout=60)
    run(in_workers.watch_gathers)
    blocks = job(model, 8, cfg=1.0).run
    gathered, ahead = run(in_workers.blocks_gathered)[0]
    assert gathered == blocks["blocks_run"] < blocks["blocks_total"]
    assert ahead >= 2 * sum(step["state"] != "reused" for step in blocks["steps"])


@pytest.fixture
def memory(monkeypatch):
    """Says what the workers' machine has, in sizes of the model."""
    machines, size = RemoteModel._machines, alone("wan").model_size()

    def have(ram, vram):
        found = [Memory(int(ram * size), vram and int(vram * size))] * 2
        monkeypatch.setattr(
            RemoteModel, "_machines", lambda self, **_: replace(machines(self), memory=found)
        )

    return have


@pytest.mark.parametrize(
    ("vram", "words"), [(2.2, "all the weights"), (1.6, "sharded because a card has room for")]
)
def test_auto_says_what_it_chose(memory, vram, words):
    memory(10, vram)  # two workers share the one device
    result = SequenceParallelLoader.execute(
        model_file("wan").name, devices="cpu,cpu", weights="auto"
    )
    assert words in result.ui["slipstream_note"][0]
    ours = job(result[0])
    assert ours.run["parallel"]["weights"] == ("replicated" if vram > 2 else "sharded")
    assert_close(ours, job(alone("wan")))


def test_a_load_that_cannot_fit_in_ram_is_refused_with_the_figures(memory):
    memory(0.4, None)
    figures = r"2 workers would need [\d.]+ MB of RAM, and this machine has [\d.]+ MB free"
    with pytest.raises(ValueError, match=figures):
        spread("wan", weights="sharded")
    with pytest.raises(ValueError, match=figures):
        spread("wan", weight_dtype="fp8_e4m3fn")
    assert_close(job(spread("wan")), job(alone("wan")))  # they share the mapped file


@pytest.mark.parametrize(
    ("storage", "options", "message"),
    [
        ("Q8_0", {"weights": "tensor_parallel"}, "cannot divide GGUF weights"),
        ("int8", {"weights": "tensor_parallel"}, "cannot divide int8_tensorwise weights"),
        ("Q8_0", {"weight_dtype": "fp8_e5m2"}, "quantised already"),
        ("fp8", {"weights": "sharded", "cfg_parallel": True}, "needs four devices"),
        ("fp8", {"weights": "tensor_parallel", "layout": "ring"}, "Set layout to 'auto'"),
        ("fp8", {"weights": "tensor_parallel"}, "1 key heads among 2 devices"),
    ],
)
def test_what_cannot_work_is_refused_by_the_loader(storage, options, message):
    with pytest.raises(ValueError, match=message):
        loaded(quantised_file("wan", storage), **options)


@pytest.mark.parametrize("weights", MODES)
def test_unloading(weights):
    model = spread("wan_2_heads", weights=weights)
    first = job(model)
    comfy.model_management.unload_all_models()
    assert model.loaded_size() == 0
    assert model.model.remote.workers.run(in_workers.models_with_weights, 60) == [0, 0]
    assert job(model).equals(first)


def test_the_gather_that_gpus_without_nccl_take():
    model = spread("wan_2_heads", weights="sharded")
    first = job(model)
    model.model.remote.workers.run(in_workers.gather_as_without_nccl, 60)
    assert job(model).equals(first)


@pytest.mark.parametrize("weights", MODES)
def test_a_model_that_made_room_for_another_comes_back_with_its_lora(weights):
    model = patches.lora(spread("wan_2_heads", weights=weights))
    first, run = job(model), model.model.remote.workers.run

    def evicted(executor, *args, **kwargs):
        prepared = executor(*args, **kwargs)
        run(in_workers.fill_the_device, 60)
        assert run(in_workers.models_with_weights, 60) == [0, 0]
        return prepared

    assert job(patches.wrapped(model, evicted, WrappersMP.PREPARE_SAMPLING)).equals(first)


def test_workers_that_lack_the_ram_to_offload_let_go_instead(memory):
    model = spread("wan")
    job(model)
    memory(0.1, None)
    size = model.loaded_size()
    assert model.partially_unload(model.offload_device, size // 3) == size


def test_what_sampling_needs_of_a_card_counts_against_ram(memory):
    memory(1.5, 2.0)
    model = spread("wan", weights="sharded")
    memory(1.0, 2.0)  # enough for two gathered blocks each, and not for the shares too
    with pytest.raises(ValueError, match="2 workers would need"):
        sample(model, 1, empty_latent(model, side=256))
