"""`slipstream tune` and `slipstream calibrate`."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from slipstream.harness.cli import run_command
from support.graphs import SAMPLES, WORKFLOWS

SMALL = ("--demo-models", "--set", "KSampler.steps=16", "--set", "EmptySD3LatentImage.batch_size=1")


@pytest.fixture
def command(server, capsys, tmp_path):
    def run(name, workflow, *flags):
        place = ("--url", server.client.url, "--output", str(tmp_path / name))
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
    good = {row[0].strip(): float(row[1].strip()[:-1]) for row in rows if float(row[3]) >= 38}
    assert len(good) < 12
    assert good[chosen] == max(good.values())
    for name in ("plot.png", "contact_sheet.png"):
        assert len(Image.open(tmp_path / "tune" / name).convert("L").getcolors()) > 50
    code, result = run_json(tmp_path / "tune" / "fastest.json")
    assert code == 0
    assert "SlipstreamTeaCache" not in json.dumps(result["prompt"])

    next((tmp_path / "tune" / "trials").glob("*/run.json")).unlink()  # as if cut short there
    before = len(server.client.get("/history"))
    code, printed = command(*flags, "--min-psnr", 101)
    assert len(server.client.get("/history")) - before == 2  # a warm-up, and that trial
    assert (code, "Nothing reached 101 dB" in printed) == (1, True)
    assert not (tmp_path / "tune" / "fastest.json").exists()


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
    (tmp_path / "newer.json").write_text(
        json.dumps(json.loads(sample.read_bytes()) | {"version": 2})
    )
    assert (
        "newer.json is not a calibration that this"
        in run_with_calibration(tmp_path / "newer.json")[1]["error"]
    )
