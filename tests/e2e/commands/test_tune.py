"""`slipstream tune` and `slipstream calibrate`."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from slipstream.harness.cli import run_command
from support.graphs import SAMPLES, WORKFLOWS, empty_store, small_batches, ui_node

SMALL = ("--demo-models", "--set", "KSampler.steps=16", "--set", "EmptySD3LatentImage.batch_size=1")


@pytest.fixture
def command(server, capsys, tmp_path):
    def run(name, workflow, *flags):
        place = ("--url", server.client.url, "--output", str(tmp_path / name))
        with small_batches():
            code = run_command([name, str(WORKFLOWS / workflow), *place, *map(str, flags)])
        return code, "".join(capsys.readouterr())

    return run


def test_tune_writes_the_fastest_good_workflow_and_resumes(command, run_json, server, tmp_path):
    flags = (
        "tune",
        "flux_teacache.json",
        *SMALL,
        "--seeds",
        1,
        "--method",
        "Auto Cache",
        "--method",
        "Fewer steps",
        "--method",
        "EasyCache",
    )
    code, printed = command(*flags, "--min-psnr", 38)
    assert code == 0, printed
    rows = [
        line.split("|")[1:-1]
        for line in printed.splitlines()
        if line.startswith("|") and "=" in line
    ]
    assert len(rows) == 12
    chosen = printed.split("SSIM 0: ")[1].split(",")[0]
    good = {row[0].strip(): float(row[1].strip()[:-1]) for row in rows if float(row[4]) >= 38}
    assert len(good) < 12
    assert good[chosen] >= 0.89 * max(good.values())  # within the timing noise
    for name in ("plot.png", "contact_sheet.png"):
        assert len(Image.open(tmp_path / "tune" / name).convert("L").getcolors()) > 50
    code, result = run_json(tmp_path / "tune" / "fastest.json")
    assert code == 0
    assert "SlipstreamTeaCache" not in json.dumps(result["prompt"])
    own = json.loads((tmp_path / "tune" / "fastest_workflow.json").read_bytes())
    assert ui_node(own, "SlipstreamTeaCache")["mode"] == 4
    assert own["groups"] == json.loads((WORKFLOWS / "flux_teacache.json").read_bytes())["groups"]

    next((tmp_path / "tune" / "trials").glob("*/run.json")).unlink()  # as if cut short there
    before = len(server.client.get("/history"))
    code, printed = command(*flags, "--min-psnr", 101)
    assert len(server.client.get("/history")) - before == 2  # a warm-up, and that trial
    assert (code, "Nothing reached 101 dB" in printed) == (1, True)
    assert not (tmp_path / "tune" / "fastest.json").exists()


def test_an_output_that_sampling_does_not_touch_lifts_no_figure(command, example, tmp_path):
    prompt = example("flux_teacache", "KSampler.steps=16", "EmptySD3LatentImage.batch_size=1")
    figures = []
    for preview in (False, True):
        if preview:
            prompt["0"] = {"class_type": "DemoLoadImage", "inputs": {"image": "input.png"}}
            prompt["00"] = {"class_type": "PreviewImage", "inputs": {"images": ["0", 0]}}
        (tmp_path / "api.json").write_text(json.dumps(prompt))
        flags = ("--seeds", 1, "--method", "Fewer steps", "--min-psnr", 55)
        code, printed = command("tune", tmp_path / "api.json", *flags)
        assert code == 1
        figures.append(printed.split("the most faithful setting")[1].split(" dB")[0])
    assert figures[0] == figures[1]


def test_where_nothing_is_skipped_nothing_wins(command, server):
    few = ("--set", "KSampler.steps=4", "--seeds", 2, "--method", "Auto Cache")
    before = len(server.client.get("/history"))
    code, printed = command("tune", "flux_teacache.json", *SMALL, *few)
    assert code == 1
    assert "Nothing helps, because no setting saved any work" in printed
    assert "steps is 4" in printed.split("Nothing helps")[1]
    assert "lower speedup" not in printed
    assert len(server.client.get("/history")) - before == 1 + 2 + 4  # no variant's second seed


@pytest.mark.parametrize("name", ["run", "tune", "calibrate", "check"])
def test_an_unwritable_output_is_found_before_sampling(server, capsys, tmp_path, name):
    (tmp_path / "file").touch()
    before = len(server.client.get("/history"))
    flags = ["--url", server.client.url, "--output", str(tmp_path / "file" / "out"), *SMALL]
    flags += ["--require-skips"] * (name == "check")
    assert run_command([name, str(WORKFLOWS / "flux_teacache.json"), *flags]) == 1
    assert "Cannot write to" in capsys.readouterr().err
    assert len(server.client.get("/history")) == before


@pytest.mark.parametrize(
    ("psnr", "code", "said"), [(20, 0, "Every gate passed"), (99, 1, "FAILED")]
)
def test_check_is_a_gate_in_one_command(command, tmp_path, psnr, code, said):
    outcome = command("check", "flux_teacache.json", *SMALL, "--min-psnr", psnr, "--require-skips")
    assert (outcome[0], said in outcome[1]) == (code, True), outcome[1]
    assert (tmp_path / "check" / "comparison.html").is_file()


def test_check_refuses_to_run_without_a_gate(command):
    assert "or nothing can fail" in command("check", "flux_teacache.json")[1]


@pytest.fixture
def run_with_calibration(server, run_json):
    def run(path, workflow="wan_teacache.json"):
        (server.folder / "models" / "slipstream").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, server.folder / "models" / "slipstream")
        setting = f"SlipstreamTeaCache.calibration={Path(path).name}"
        return run_json(WORKFLOWS / workflow, "--demo-models", "--set", setting)

    return run


def test_each_expert_gets_a_calibration_that_teacache_uses(command, run_with_calibration, tmp_path):
    code, printed = command(
        "calibrate", "wan22_two_experts_cache_dit.json", "--demo-models", "--seeds", 1
    )
    assert code == 0, printed
    assert len(list((tmp_path / "calibrate").glob("*.json"))) == 2
    (measured,) = (tmp_path / "calibrate").glob("*/run.json")
    assert [run["calls_reused"] for run in json.loads(measured.read_bytes())["runs"]] == [0, 0]
    shutil.rmtree(tmp_path / "calibrate")
    assert command("calibrate", "wan_teacache.json", "--demo-models", "--seeds", 1)[0] == 0
    (run,) = run_with_calibration(next((tmp_path / "calibrate").glob("*.json")))[1]["runs"]
    assert run["cache"]["polynomial"] == "your calibration"
    assert run["calls_reused"] >= 10


def test_stored_and_bad_calibrations(run_with_calibration, tmp_path):
    sample = SAMPLES / "teacache_calibration_v1.json"
    assert run_with_calibration(sample)[1]["runs"][0]["calls_reused"] > 0
    assert (
        "is for Wan, not for FLUX.1"
        in run_with_calibration(sample, "flux_teacache.json")[1]["error"]
    )
    (tmp_path / "nan.json").write_text(
        json.dumps(json.loads(sample.read_bytes()) | {"coefficients": [1.0, float("nan")]})
    )
    error = run_with_calibration(tmp_path / "nan.json")[1]["error"]
    assert "coefficients.1: Input should be a finite number" in error
    (tmp_path / "newer.json").write_text(
        json.dumps(json.loads(sample.read_bytes()) | {"version": 2})
    )
    assert (
        "newer.json is not a calibration that this"
        in run_with_calibration(tmp_path / "newer.json")[1]["error"]
    )


def test_tune_offers_speed_up_with_its_plan(command, run_json, server, tmp_path):
    flags = ("--set", "KSampler.steps=20", "--seeds", 2, "--method", "Speed Up", "--min-psnr", 25)
    code, printed = command("tune", "flux_teacache.json", *SMALL, *flags)
    assert code == 0, printed
    empty_store(server)
    assert run_json(tmp_path / "tune" / "fastest.json")[1]["work"]["ratio"] > 2
    own = json.loads((tmp_path / "tune" / "fastest_workflow.json").read_bytes())
    fidelity, plan = ui_node(own, "SlipstreamSpeedUp")["widgets_values"]
    assert fidelity >= 25 and plan


def test_tune_scores_a_profile_that_it_learned(command, tmp_path):
    flags = ("--seeds", 1, "--method", "Auto Cache with a profile", "--min-psnr", 30)
    code, printed = command("tune", "flux_teacache.json", *SMALL, *flags)
    (profile,) = (tmp_path / "tune").glob("tune-*.json")
    assert code == 0 and f"It needs the profile {profile}" in printed
    assert json.loads(profile.read_bytes())["entries"][0]["pictures"] == 4
    assert profile.stem in (tmp_path / "tune" / "fastest.json").read_text()


@pytest.mark.thorough
def test_tune_learns_a_profile_and_hands_it_over(capsys, tmp_path):
    """On servers of its own, so that the profile has to travel."""
    output, models = tmp_path / "tune", tmp_path / "models"
    flags = ["--seeds", "2", "--method", "Auto Cache with a profile", "--min-psnr", "35", "--cpu"]
    workflow = str(WORKFLOWS / "flux_teacache.json")
    assert run_command(["tune", workflow, *SMALL, *flags, "--output", str(output)]) == 0
    (profile,) = output.glob("tune-*.json")
    assert f"It needs the profile {profile}" in capsys.readouterr().out
    trials = [json.loads(p.read_bytes())["runs"][0] for p in output.glob("trials/*/run.json")]
    learned = {run["settings"]["seed"] for run in trials if run.get("learning")}
    scored = {run["settings"]["seed"] for run in trials if run["cache"]}
    assert (len(learned), len(scored), learned & scored) == (4, 2, set())
    own = json.loads((output / "fastest_workflow.json").read_bytes())
    assert ui_node(own, "SlipstreamAutoCache")["widgets_values"][1] == profile.stem
    (models / "slipstream").mkdir(parents=True)
    shutil.copy(profile, models / "slipstream")
    place = ["--models", str(models), "--output", str(tmp_path / "run"), "--cpu"]
    assert run_command(["run", str(output / "fastest_workflow.json"), *SMALL, *place]) == 0
    assert f"(profile '{profile.stem}', learned from 4 pictures)" in capsys.readouterr().out
