"""Workflow files as people really have them."""

import json
from pathlib import Path

import pytest
from PIL import Image

from support.graphs import SAMPLES, WORKFLOWS, node_id, ui_node

QUICK = ("--set", "KSampler.steps=4")


@pytest.fixture
def ui():
    return json.loads((WORKFLOWS / "flux_teacache.json").read_bytes())


@pytest.fixture
def run_ui(run_json, tmp_path):
    def run(workflow):
        (tmp_path / "ui.json").write_text(json.dumps(workflow))
        return run_json("ui.json", "--demo-models", *QUICK)

    return run


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])  # Notepad's, and PowerShell's
def test_a_windows_file_with_odd_names(run_json, ui, tmp_path, encoding):
    ui_node(ui, "KSampler")["title"] = "Échantillon 采样"
    ui_node(ui, "SaveImage")["widgets_values"] = ["my pictures/猫 & $(x) #1"]
    path = tmp_path / "My Wörkflows" / "a b.json"
    path.parent.mkdir()
    path.write_text(json.dumps(ui, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    code, result = run_json(path, "--demo-models", "--set", "Échantillon 采样.steps=3")
    assert code == 0, result
    assert len(result["runs"][0]["steps"]) == 3
    pictures = list(Path(result["folder"]).glob("*猫*.png"))
    assert pictures
    assert not set("$&# ") & set(pictures[0].name)


def test_a_prompt_wrapper_and_the_png_that_it_saves(run_json, example, tmp_path):
    body = {"client_id": "x", "prompt": example("flux_teacache", "KSampler.steps=4")}
    (tmp_path / "body.json").write_text(json.dumps(body))
    first = next(Path(run_json("body.json")[1]["folder"]).glob("*-0-*.png"))
    again = next(Path(run_json(first)[1]["folder"]).glob("*-0-*.png"))
    assert first != again
    assert Image.open(first).tobytes() == Image.open(again).tobytes()


def test_bypassed_and_muted_nodes(run_ui, ui):
    ui_node(ui, "SlipstreamTeaCache")["mode"] = 4
    ui_node(ui, "SlipstreamTimingReport")["mode"] = 2
    code, result = run_ui(ui)
    assert code == 0, result
    assert result["runs"][0]["cache"] is None
    assert all(output["file"].endswith(".png") for output in result["outputs"])


def test_a_subgraph_as_the_page_saves_it(run_json):
    code, result = run_json(SAMPLES / "subgraph_workflow.json", "--demo-models")
    assert code == 0, result
    assert ":" in result["runs"][0]["sampler_node"]
    assert result["runs"][0]["calls_reused"] > 0


def test_a_missing_node_is_named(run_ui, ui):
    ui_node(ui, "FluxGuidance").update(type="FancyGuidance", properties={})
    code, result = run_ui(ui)
    assert code == 1
    assert "does not have node 7 (FancyGuidance)" in result["error"]


def test_nodes_that_only_the_browser_has_are_left_out(run_ui, ui):
    for number, kind in enumerate(("Label (rgthree)", "Fast Groups Bypasser (rgthree)"), 90):
        ui["nodes"].append({"id": number, "type": kind, "mode": 0, "inputs": [], "outputs": []})
    code, result = run_ui(ui)
    assert code == 0, result


def test_a_missing_node_that_is_the_only_output_is_named(run_ui, ui):
    ui_node(ui, "SaveImage").update(type="FancySave", properties={})
    assert "(FancySave)" in run_ui(ui)[1]["error"]


@pytest.mark.parametrize("suffix", ["webp", "mp4", "webm"])
def test_a_video_that_comfyui_saved_runs_again(run_json, example, tmp_path, suffix):
    prompt = example("wan_teacache", "KSampler.steps=2", "KSampler.seed=1234")
    save = node_id(prompt, "SaveAnimatedWEBP")
    frames = {"images": prompt[save]["inputs"]["images"], "fps": 8}
    if suffix == "webm":
        inputs = {**frames, "filename_prefix": "v", "codec": "vp9", "crf": 32}
        prompt[save] = {"class_type": "SaveWEBM", "inputs": inputs}
    elif suffix == "mp4":
        prompt["video"] = {"class_type": "CreateVideo", "inputs": frames}
        inputs = {"video": ["video", 0], "filename_prefix": "v", "format": "auto", "codec": "auto"}
        prompt[save] = {"class_type": "SaveVideo", "inputs": inputs}
    (tmp_path / "api.json").write_text(json.dumps(prompt))
    code, result = run_json(next(Path(run_json("api.json")[1]["folder"]).glob(f"*.{suffix}")))
    assert code == 0, result
    assert result["runs"][0]["settings"]["seed"] == 1234


def test_a_missing_model_is_named(run_json):
    code, result = run_json(WORKFLOWS / "flux_teacache.json")
    assert code == 1
    assert "flux1-dev.safetensors" in result["error"]


def test_stages_come_from_the_nodes_that_ran(run_json, example, tmp_path):
    prompt = example("flux_teacache", "KSampler.steps=12")
    del prompt[node_id(prompt, "SlipstreamTimingReport")]  # the harness needs none
    (tmp_path / "api.json").write_text(json.dumps(prompt))
    result = run_json("api.json", "--warmup")[1]
    stages = result["stages_ms"]
    assert all(stages[name] > 0 for name in ("loading", "text_encoding", "denoising", "decoding"))
    assert sum(stages.values()) == pytest.approx(result["total_ms"], abs=0.01)
    assert stages["denoising"] > 0.5 * result["runs"][0]["total_ms"]
