"""`slipstream run` against a running ComfyUI."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from slipstream.harness.batch import on_ray
from slipstream.harness.batch.servers import OneServer
from slipstream.harness.batch.settling import settled
from slipstream.harness.cli import run_command
from support.graphs import WORKFLOWS, node_id, offline_comfy_cli, ui_on_demo_models

FLUX = WORKFLOWS / "flux_cache_dit.json"
QUICK = ("--demo-models", "--set", "KSampler.steps=8")


WITH_SOUND = ("h3", "ltx2")  # no demo model stands in for them, so test_workers.py runs them
EXAMPLES = [
    path for path in sorted(WORKFLOWS.glob("*.json")) if not path.stem.startswith(WITH_SOUND)
]


@pytest.mark.parametrize("workflow", EXAMPLES, ids=lambda path: path.stem)
def test_every_example_runs_and_skips(run_json, server, example, tmp_path, workflow):
    settled(OneServer(server.client), [example(workflow.stem)], 120, tmp_path / "learning")
    code, result = run_json(workflow, "--demo-models")
    assert code == 0, result
    cached = [run for run in result["runs"] if run["cache"]]
    is_lossless = workflow.stem == "z_image_sequence_parallel"
    assert cached or is_lossless or result["runs"][0]["learning"]["learned"]
    assert all(run["calls_reused"] > 0 for run in cached)
    files = [Path(result["folder"], output["file"]) for output in result["outputs"]]
    assert {file.suffix for file in files} in ({".json", ".png"}, {".json", ".webp"})
    assert all(file.stat().st_size for file in files)
    assert json.loads(Path(result["folder"], "run.json").read_bytes())["runs"] == result["runs"]


def test_api_format_and_overrides(run_json, example, tmp_path):
    prompt = example("flux_teacache")
    (tmp_path / "api.json").write_text(json.dumps(prompt))
    sampler = node_id(prompt, "KSampler")
    overrides = [f"{sampler}.steps=5", "Prompt.text=12", "SlipstreamTeaCache.rel_l1_thresh=0.5"]
    code, result = run_json("api.json", *(part for o in overrides for part in ("--set", o)))
    assert code == 0, result
    assert len(result["runs"][0]["denoise_step_ms"]) == 5
    assert result["runs"][0]["cache"]["settings"]["rel_l1_thresh"] == 0.5
    assert result["prompt"][node_id(prompt, "CLIPTextEncode")]["inputs"]["text"] == "12"


def test_the_same_workflow_twice_is_measured_twice(run_json):
    first, second = (run_json(FLUX, *QUICK)[1] for _ in range(2))
    assert first["folder"] != second["folder"]
    assert first["runs"][0]["denoise_step_ms"] != second["runs"][0]["denoise_step_ms"]


def test_no_cache_bypasses_the_cache(run_json):
    (run,) = run_json(FLUX, *QUICK, "--no-cache")[1]["runs"]
    assert run["cache"] is None
    assert run["blocks_run"] == run["blocks_total"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--set", "SlipstreamCacheDiT.Fn=12"), ["SlipstreamCacheDiT", "none of this model's 12"]),
        (("--set", "UNETLoader.unet_name=gone.safetensors"), ["UNETLoader", "gone.safetensors"]),
        (("--set", 'SaveImage.images=["1", 0]'), ["SaveImage", "mismatch"]),
        (("--set", "KSampler.step=3"), ["no input 'step'", "steps"]),
        (("--set", "KSampler.steps=2.5"), ["whole number"]),
        (("--set", "Nobody.steps=3"), ["no node", "'Nobody'"]),
        (("--set", "steps"), ["NODE.INPUT=VALUE"]),
        (("--cpu",), ["--cpu is for a ComfyUI that slipstream starts"]),
    ],
)
def test_failures_name_their_cause(run_json, flags, expected):
    code, result = run_json(FLUX, *QUICK, *flags)
    assert (code, result["ok"]) == (1, False)
    for words in expected:
        assert words in result["error"]


def test_a_used_output_folder_is_left_alone(run_json, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    code, result = run_json(FLUX, *QUICK, "--output", tmp_path)
    assert code == 1
    assert "not an empty folder" in result["error"]
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_the_deadline_takes_the_prompt_off_the_server(run_json, server):
    code, result = run_json(FLUX, *QUICK, "--set", "KSampler.steps=10000", "--timeout", 1)
    assert code == 1
    assert "did not finish within 1 s" in result["error"]
    deadline = time.monotonic() + 20
    while server.client.get("/queue")["queue_running"]:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_progress_and_summary_for_people(server, capsys, tmp_path):
    flags = ["--url", server.client.url, "--output", str(tmp_path / "out")]
    assert run_command(["run", str(FLUX), *QUICK, *flags]) == 0
    printed = capsys.readouterr()
    assert "step 8/8" in printed.err
    assert "Cache-DiT: reused" in printed.out


def test_a_proxy_is_not_asked_for_this_machine(run_json, monkeypatch):
    with socket.socket() as dead_proxy:
        dead_proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{dead_proxy.getsockname()[1]}")
        monkeypatch.delenv("no_proxy", raising=False)
        assert run_json(FLUX, *QUICK)[0] == 0


def test_a_dead_server(capsys):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        assert run_command(["run", str(FLUX), "--url", url]) == 1
    assert f"No ComfyUI answers at {url}" in capsys.readouterr().err


@pytest.mark.thorough(name="flux_teacache")
@pytest.mark.thorough(name="wan_cache_dit")
@pytest.mark.parametrize(
    "name", ["flux_cache_dit", "flux_teacache", "wan_cache_dit", "wan_teacache"]
)
def test_comfy_run_runs_our_workflows(server, example, tmp_path, name):
    """The UI-format file goes to comfy-cli itself, with only its loaders and sizes swapped."""
    swapped = example(name)
    workflow = ui_on_demo_models(name, swapped)
    (tmp_path / "workflow.json").write_text(json.dumps(workflow))
    before = set(server.client.get("/history"))
    command = [sys.executable, "-m", "comfy_cli", "run", "--workflow", "workflow.json", "--wait"]
    command += [
        "--where",
        "local",
        "--host",
        "127.0.0.1",
        "--port",
        server.client.url.split(":")[-1],
    ]
    subprocess.run(command, cwd=tmp_path, env=offline_comfy_cli(tmp_path), check=True, timeout=120)
    (entry,) = (entry for key, entry in server.client.get("/history").items() if key not in before)
    (report,) = entry["outputs"][node_id(swapped, "SlipstreamTimingReport")]["slipstream_report"]
    assert report["runs"][0]["calls_reused"] > 0


def test_many_workflows_and_seeds_go_on_after_a_failure_and_resume(
    server, capsys, monkeypatch, example, tmp_path
):
    monkeypatch.chdir(tmp_path)
    good = example("flux_teacache", "KSampler.steps=2", "EmptySD3LatentImage.batch_size=1")
    bad = json.loads(json.dumps(good).replace("demo_flux", "missing"))
    for name, prompt in (("bad", bad), ("good & $(x)", good)):
        (tmp_path / f"{name}.json").write_text(json.dumps(prompt))

    def run(seeds):
        arguments = [
            "run",
            "bad.json",
            "good & $(x).json",
            "--seeds",
            str(seeds),
            "--output",
            "out",
        ]
        code = run_command([*arguments, "--url", server.client.url, "--json"])
        return code, json.loads(capsys.readouterr().out)["results"]

    code, results = run(2)
    assert code == 1
    assert ["missing" in (result["error"] or "") for result in results] == [
        True,
        True,
        False,
        False,
    ]
    saved = [Path(result["folder"], "run.json").read_bytes() for result in results[2:]]
    seeds = [json.loads(text)["runs"][0]["settings"]["seed"] for text in saved]
    assert seeds[1] == seeds[0] + 1
    again = [Path(result["folder"], "run.json").read_bytes() for result in run(3)[1][3:]]
    assert again[:2] == saved and len(again) == 3


def test_devices_without_ray_gives_the_command(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(on_ray, "find_spec", lambda name: None)
    assert run_command(["run", str(FLUX), "--devices", "ray", "--output", str(tmp_path)]) == 1
    assert '-m pip install "ray>=2.52"' in capsys.readouterr().err


def test_a_batch_shows_each_warning_once_and_can_fail_on_it(server, example, tmp_path, capsys):
    prompt = example("flux_auto_cache", "KSampler.steps=12", "SlipstreamAutoCache.profile=absent")
    (tmp_path / "w.json").write_text(json.dumps(prompt))
    run = ["run", str(tmp_path / "w.json"), "--url", server.client.url, "--output"]
    batch = [*run, str(tmp_path / "batch"), "--seeds", "2"]
    assert run_command(batch) == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "absent.json" in line)
    assert line.startswith("Warning in 2 of 2 runs: Auto Cache: it used the default policy")
    assert run_command([*batch, "--fail-on-warning"]) == 1
    assert run_command([*run, str(tmp_path / "one"), "--fail-on-warning"]) == 1
    assert run_command(["compare", *[str(tmp_path / "one")] * 2, "--fail-on-warning"]) == 1
    good = ["--set", "SlipstreamAutoCache.profile=", "--fail-on-warning"]
    assert run_command([*run, str(tmp_path / "good"), *good]) == 0


def test_check_times_no_second_run_on_one_side(server, example, tmp_path):
    (tmp_path / "w.json").write_text(json.dumps(example("flux_measure_fidelity")))
    places = [str(tmp_path / "w.json"), "--url", server.client.url, "--output", str(tmp_path / "o")]
    assert run_command(["check", *places, "--require-skips"]) == 0
    for side in ("base", "new"):
        (run,) = json.loads((tmp_path / "o" / side / "run.json").read_bytes())["runs"]
        assert "fidelity" not in run and (run["cache"] is None) == (side == "base")
