"""The block caches together with core's fp8 weights, offloading and multi-GPU split."""

import threading
from collections import Counter

import comfy.cli_args
import comfy.samplers
import comfy.sd
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from safetensors.torch import load_file, save_file

from support import patches
from support.models import DEPTH, cache_dit, sample, teacache
from support.workers.loading import alone, model_file
from support.zoo import job_for, specimen_model

pytestmark = pytest.mark.older_comfyui


def assert_composes(cached, model):
    plain = sample(model)
    assert sample(cached(model, 1e-9)).equals(plain)
    skipping = sample(cached(model))
    assert skipping.blocks == skipping.run["blocks_run"] < plain.blocks
    frozen, answers = patches.frozen_input(cached(model))
    assert sample(frozen).reused_steps[0] == 2
    torch.testing.assert_close(answers[2], answers[1], rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["flux", "wan"])
@pytest.mark.parametrize("weight_dtype", ["fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2"])
def test_fp8_weight_types(cached, kind, weight_dtype):
    model = alone(kind, weight_dtype)
    assert "float8" in str(model.model.get_dtype())
    assert_composes(cached, model)


@pytest.mark.parametrize("kind", ["flux", "wan"])
@torch.inference_mode()  # as ComfyUI runs its loaders
@pytest.mark.devices("cpu", "cuda")  # The second device cannot hold another kind of tensor.
def test_a_scaled_fp8_checkpoint_with_a_lora(cached, kind, tmp_path):
    weights = load_file(model_file(kind)) | {"scaled_fp8": torch.zeros(0).to(torch.float8_e4m3fn)}
    for name, weight in list(weights.items()):
        if "blocks." in name and name.endswith(".weight") and weight.ndim == 2:
            scale = weight.abs().max() / 448
            weights[name] = (weight / scale).to(torch.float8_e4m3fn)
            weights[name.removesuffix("weight") + "scale_weight"] = scale
    config = '{"transformer": {"text_dim": 32}}' if kind == "wan" else "{}"
    save_file(weights, tmp_path / "scaled.safetensors", {"config": config})
    model = comfy.sd.load_diffusion_model(str(tmp_path / "scaled.safetensors"))
    assert 0 < sample(model).error(sample(alone(kind))) < 0.1
    assert_composes(cached, patches.lora(model))


def offloaded(model):
    """Counts, by block, the weights that are fetched."""
    model, fetched = patches.offloaded(model), Counter()
    for index in range(DEPTH):
        model.add_weight_wrapper(
            f"diffusion_model.blocks.{index}.ffn.2.weight",
            lambda weight, index=index: (fetched.update([index]), weight)[1],
        )
    return model, fetched


@pytest.mark.parametrize(("node", "first_block"), [(teacache, 3), (cache_dit, 6)])
def test_a_skipped_block_loads_no_weights(node, first_block):
    expected = sample(node(patches.lora(alone("wan"))))
    model, fetched = offloaded(patches.lora(alone("wan")))
    result = sample(node(model))
    assert result.reused_steps == [2, 3, 4]
    assert fetched == {0: first_block, 1: 3, 2: 3, 3: 3}
    assert result.error(expected) < 1e-5


@pytest.mark.parametrize(("threshold", "prefetches"), [(1.0, False), (0.0, True)])
def test_ltx2_does_not_prefetch_the_weights_of_blocks_that_it_may_skip(threshold, prefetches):
    seen = set()

    def as_under_dynamic_vram(executor, *args, **kwargs):
        options = next(a for a in args if isinstance(a, dict))
        options["prefetch_dynamic_vbars"] = True
        return executor(*args, **kwargs)

    def watch(args, extra):
        seen.add(args["transformer_options"]["prefetch_dynamic_vbars"])
        return extra["original_block"](args)

    kind = WrappersMP.DIFFUSION_MODEL
    model = patches.wrapped(specimen_model("LTX-2"), as_under_dynamic_vram, kind)
    model.set_model_patch_replace(watch, "dit", "double_block", 0)
    sample(cache_dit(model, threshold), 3, **job_for("LTX-2"))
    assert seen == {prefetches}


@pytest.mark.skipif(
    not hasattr(comfy.samplers, "_calc_cond_batch_multigpu"), reason="no multi-GPU split here"
)
@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("kind", ["flux", "wan"])
def test_the_multi_gpu_cfg_split(cached, kind, ours_first):
    """Core's own clones, threads and scheduler, with a second CPU device for the second GPU."""
    threads = set()

    def note_thread(executor, *args, **kwargs):
        threads.add((threading.get_ident(), id(executor.class_obj)))
        return executor(*args, **kwargs)

    def split(model):
        model, second = model.clone(), model.deepclone_multigpu(torch.device("cpu", 1))
        second.is_multigpu_base_clone = True
        model.set_additional_models("multigpu", [second])
        return model

    model = patches.wrapped(alone(kind), note_thread)
    expected = sample(cached(model), 8, cfg=3)
    threads.clear()
    result = sample(split(cached(model)) if ours_first else cached(split(model)), 8, cfg=3)
    assert len(threads) == 2
    assert len(result.calls) == 16
    assert result.reused_steps == expected.reused_steps != []
    assert result.error(expected) < 1e-5


def test_newer_comfyuis_compiler_is_off_for_a_block_cached_run_only(cached, wan, monkeypatch):
    flags, seen = comfy.cli_args.args, []
    monkeypatch.setattr(flags, "disable_comfy_compiler", False, raising=False)

    def fail(*_):
        seen.append(flags.disable_comfy_compiler)
        raise RuntimeError("stop")

    for threshold in (0.5, 0.0):
        with pytest.raises(RuntimeError, match="stop"):
            sample(cached(wan, threshold), callback=fail)
        assert flags.disable_comfy_compiler is False
    assert seen == [True, False]
