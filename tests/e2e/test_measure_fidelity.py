"""Measure Fidelity over the API: what it remembers, and that it agrees with `compare`."""

import copy

import pytest
import torch
from safetensors.torch import save_file

from slipstream.harness.compare.comparison import Comparison
from slipstream.harness.compare.results import read_result
from slipstream.harness.graphs.edits import overridden, without_lossy
from slipstream.harness.runner import run_prompt
from support.graphs import in_a_loop, node_id, report_of

MEASURE, AUTO = "SlipstreamMeasureFidelity", "SlipstreamAutoCache"
SMALL = ("KSampler.steps=16", "EmptySD3LatentImage.batch_size=3")


def with_measuring(prompt):
    sampler = prompt[node_id(prompt, "KSampler")]["inputs"]
    inputs = {"model": sampler["model"], "vae": [node_id(prompt, "DemoVAELoader"), 0]}
    sampler["model"] = ["measure", 0]
    return prompt | {"measure": {"class_type": MEASURE, "inputs": inputs}}


def assert_true_figures(server, prompt, folder, measured=None):
    """The node's figures, in the order of the saved pictures, are those of `compare`."""
    runs = run_prompt(server.client, prompt, folder / "new", every_node=False)["runs"]
    measured = runs if measured is None else measured
    run_prompt(server.client, without_lossy(prompt, server.client.object_info), folder / "base")
    pairs = Comparison(read_result(folder / "base"), read_result(folder / "new")).pairs
    found = [picture["psnr"] for run in measured for picture in run["fidelity"]["pictures"]]
    assert found == pytest.approx([pair.psnr for pair in pairs], abs=2e-3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("flux_auto_cache", SMALL),
        (
            "wan_teacache",
            ("EmptyHunyuanLatentVideo.batch_size=1", "SaveAnimatedWEBP.lossless=true"),
        ),
    ],
)
def test_it_agrees_with_compare(server, example, tmp_path, name, settings):
    prompt = example(name, *settings)
    run_prompt(server.client, without_lossy(prompt, server.client.object_info), tmp_path / "base")
    report = run_prompt(server.client, with_measuring(prompt), tmp_path / "new")["runs"][0][
        "fidelity"
    ]
    pairs = Comparison(read_result(tmp_path / "base"), read_result(tmp_path / "new")).pairs
    assert [p["psnr"] for p in report["pictures"]] == pytest.approx(
        [p.psnr for p in pairs], abs=2e-3
    )
    assert [p["ssim"] for p in report["pictures"]] == pytest.approx(
        [p.ssim for p in pairs], abs=2e-5
    )
    assert report["speedup"] == pytest.approx(report["plain_ms"] / report["fast_ms"], abs=1e-3)
    server.client.download(report["file"], tmp_path / "pair")
    assert (tmp_path / "pair").stat().st_size > 1000


def test_only_a_caches_settings_keep_the_baseline(server, example):
    prompt = example("flux_measure_fidelity", *SMALL, "KSampler.seed=501")
    sampler = node_id(prompt, "KSampler")
    shift = {"model": prompt[sampler]["inputs"]["model"], "shift": 3.0}  # after the cache
    prompt["shift"] = {"class_type": "ModelSamplingAuraFlow", "inputs": shift}
    prompt[sampler]["inputs"]["model"] = ["shift", 0]

    def is_reused(*changes):
        changed = overridden(prompt, changes, server.client.object_info)
        (run,) = report_of(server.client.execute(changed, 120))["runs"]
        if run["fidelity"]["baseline_reused"]:  # An old clock time is no measurement.
            assert run["measured_speedup"] is None and "an estimated" in run["fidelity"]["message"]
        kind = "estimated" if run["fidelity"]["baseline_reused"] else "measured"
        assert run[f"{kind}_speedup"] == pytest.approx(run["fidelity"]["speedup"], abs=2e-3)
        return run["fidelity"]["baseline_reused"]

    assert not is_reused()
    assert is_reused(f"{AUTO}.speedup=2")
    for change in (
        "KSampler.seed=502",
        "Prompt.text=red box",
        "shift.shift=2",
        "FluxGuidance.guidance=2",
    ):
        assert not is_reused(change), change
    assert is_reused(f"{AUTO}.speedup=1.5")


def test_two_samplers_are_each_measured_from_their_own_input(server, example, tmp_path):
    prompt = example("flux_measure_fidelity", *SMALL, "KSampler.seed=503")
    first = node_id(prompt, "KSampler")
    prompt["second"] = copy.deepcopy(prompt[first])
    prompt["second"]["inputs"].update(latent_image=[first, 0], denoise=0.6)
    prompt[node_id(prompt, "SlipstreamTimingReport")]["inputs"]["after"] = ["second", 0]
    for speedup, reused in ((2, [False, False]), (2.5, [True, False])):
        prompt[node_id(prompt, AUTO)]["inputs"]["speedup"] = speedup
        runs = report_of(server.client.execute(prompt, 120))["runs"]
        assert [run["fidelity"]["baseline_reused"] for run in runs] == reused
    # With the cache on the second alone, its figure is that of the final pictures.
    prompt[first]["inputs"]["model"] = [node_id(prompt, "UNETLoader"), 0]
    prompt[node_id(prompt, "VAEDecode")]["inputs"]["samples"] = ["second", 0]
    assert_true_figures(server, prompt, tmp_path)


def test_each_prompt_of_a_list_has_its_own_baseline(server, example, tmp_path):
    prompt = example("flux_measure_fidelity", *SMALL, "KSampler.seed=504")
    texts = {"red": "red ball grass", "blue": "blue box sand"}
    prompt |= {
        k: {"class_type": "PrimitiveString", "inputs": {"value": v}} for k, v in texts.items()
    }
    items = {f"inputs.input{index}": [key, 0] for index, key in enumerate(texts)}
    prompt["list"] = {"class_type": "CreateList", "inputs": items}
    prompt[node_id(prompt, "CLIPTextEncode")]["inputs"]["text"] = ["list", 0]
    for speedup, reused in ((2, False), (2.5, True)):
        prompt[node_id(prompt, AUTO)]["inputs"]["speedup"] = speedup
        outputs = server.client.execute(prompt, 120).outputs
        report = outputs[node_id(prompt, "SlipstreamTimingReport")]["slipstream_report"][-1]
        assert [run["fidelity"]["baseline_reused"] for run in report["runs"]] == [reused] * 2
    assert_true_figures(server, prompt, tmp_path, report["runs"])


def fidelities(server, prompt):
    return [run["fidelity"] for run in report_of(server.client.execute(prompt, 120))["runs"]]


def on_a_guider_with_two_models(prompt):
    """Returns the inputs of a node that takes the second model, which makes the negative."""
    key, second = node_id(prompt, "KSampler"), {"model": [node_id(prompt, "UNETLoader"), 0]}
    old = prompt[key]["inputs"]
    guider = {name: old[name] for name in ("model", "positive", "negative")}
    nodes = {
        "second": ("SlipstreamStepTiming", second),
        "guider": ("DualModelGuider", guider | {"model_negative": ["second", 0], "cfg": 2.0}),
        "noise": ("RandomNoise", {"noise_seed": old["seed"]}),
        "sampler": ("KSamplerSelect", {"sampler_name": "euler"}),
        "sigmas": ("BasicScheduler", {**second, "scheduler": "simple", "steps": 16, "denoise": 1}),
    }
    parts = {name: [name, 0] for name in ("guider", "noise", "sampler", "sigmas")}
    nodes[key] = ("SamplerCustomAdvanced", parts | {"latent_image": old["latent_image"]})
    prompt |= {name: {"class_type": kind, "inputs": it} for name, (kind, it) in nodes.items()}
    return second


@pytest.mark.parametrize("is_second", [False, True])
def test_an_overwritten_lora_that_was_loaded_again_gets_a_new_plain_run(
    server, example, tmp_path, is_second
):
    prompt = example("flux_measure_fidelity", *SMALL, "KSampler.seed=505")
    file = server.folder / "models" / "loras" / "mine.safetensors"
    file.parent.mkdir(parents=True, exist_ok=True)
    user = prompt[node_id(prompt, AUTO)]["inputs"]
    user = on_a_guider_with_two_models(prompt) if is_second else user
    inputs = {"model": user["model"], "lora_name": file.name, "strength_model": 1.0}
    prompt["lora"] = {"class_type": "LoraLoaderModelOnly", "inputs": inputs}
    user["model"] = ["lora", 0]
    for seed in (1, 2):
        change = torch.randn(64, 128, generator=torch.Generator().manual_seed(seed)) * 0.03
        save_file({"diffusion_model.final_layer.linear.diff": change}, file)
        # With another workflow, ComfyUI drops what this one has loaded.
        server.client.execute(example("flux_teacache", "KSampler.steps=1"), 120)
        result = run_prompt(server.client, prompt, tmp_path / f"new{seed}", every_node=False)
        found = result["runs"][0]["fidelity"]
        assert not found["baseline_reused"]
        assert is_second or found["psnr"] > 30  # At that guider's cfg, the true figure is lower.
    run_prompt(server.client, without_lossy(prompt, server.client.object_info), tmp_path / "base")
    pairs = Comparison(read_result(tmp_path / "base"), read_result(tmp_path / "new2")).pairs
    true = [pair.psnr for pair in pairs]
    assert [picture["psnr"] for picture in found["pictures"]] == pytest.approx(true, abs=2e-3)


def test_a_prompt_that_comes_out_of_a_loop_has_its_own_plain_run(server, example, tmp_path):
    prompt = example("flux_measure_fidelity", *SMALL, "KSampler.seed=506")
    prompt = in_a_loop(prompt, 2, "FluxGuidance", "conditioning")
    prompt[node_id(prompt, "KSampler")]["inputs"]["negative"] = ["91", 0]
    for text in ("red ball grass", "blue box sand"):
        prompt[node_id(prompt, "CLIPTextEncode")]["inputs"]["text"] = text
        (run,) = report_of(server.client.execute(prompt, 120))["runs"]
        assert not run["fidelity"]["baseline_reused"]
    assert_true_figures(server, prompt, tmp_path, [run])


def test_a_report_after_a_loop_has_every_pass(server, example):
    prompt = in_a_loop(example("flux_measure_fidelity", *SMALL, "KSampler.seed=507"), 2)
    first, second = fidelities(server, prompt)
    assert 25 < first["psnr"] < 99 and 25 < second["psnr"] < 99
