from functools import partial

import comfy.model_management
import pytest
import torch

from slipstream.harness.cli import run_command
from slipstream.harness.demo import architectures
from slipstream.harness.selftest import nodes, pack, page, speed
from slipstream.runtime.methods.timing import Timing

DEVICE = comfy.model_management.get_torch_device()


def rows(path):
    table = path.read_text(encoding="utf-8").split("\n\n")[1].splitlines()[2:]
    cells = ([cell.strip() for cell in line.split(" | ")] for line in table)
    return {row[0].removeprefix("| "): (row[1], row[3]) for row in cells}


@pytest.mark.devices("second", "cuda")
@pytest.mark.usefixtures("pretrained")
@pytest.mark.second_device
def test_the_main_job_runs_on_the_device(tmp_path, monkeypatch, caplog):
    caplog.set_level("NOTSET", "slipstream")  # The command quiets the log, and this restores it.
    monkeypatch.setattr(speed, "STEPS", 18)
    monkeypatch.setattr(speed, "LEARNING_QUEUES", 1)
    monkeypatch.setattr(speed, "FULL_SIZE_BYTES", 1e15)
    code = run_command(["selftest", "--output", str(tmp_path / "page.md")])
    found = rows(tmp_path / "page.md")
    assert code == 0, found
    verdict, text = found["Speed on real weights (google/ddpm-cifar10-32)"]
    assert verdict == "passed" and "With a profile: 6 calls" in text
    assert [verdict for verdict, _ in found.values()][:9] == ["passed"] * 9
    assert f"{DEVICE}: " in (tmp_path / "page.md").read_text(encoding="utf-8")


@pytest.mark.usefixtures("profiles")
def test_the_full_size_part_at_a_small_size():
    assert speed.on_random_flux(partial(architectures.flux, 128, 1, 1), 4, 4).count("9 calls") == 2


def test_it_goes_on_past_a_failing_part_and_names_the_fault(tmp_path, monkeypatch):
    class Wrong(Timing):
        def start(self, job, memory):
            run = super().start(job, memory)
            run.evaluate = lambda evaluation, x, options: evaluation.compute(x, options) * 1.01
            return run

    def lacking():
        raise page.Skipped("it needs | a GPU")

    monkeypatch.setattr("slipstream.nodes.step_timing.Timing", Wrong)
    timing = nodes.NodeChecks(tmp_path).parts()["Per-Step Timing and Timing Report"]
    parts = {"wrong": timing, "lacking": lacking, "good": lambda: "Fine."}
    assert not page.run_parts(parts, DEVICE, tmp_path / "page.md")
    found = rows(tmp_path / "page.md")
    assert [verdict for verdict, _ in found.values()] == ["FAILED", "skipped", "passed"]
    assert "it changes the result (nodes.py, line" in found["wrong"][1]
    assert torch.__version__ in (tmp_path / "page.md").read_text(encoding="utf-8")


def test_the_pack_holds_what_is_missing_and_its_needs_but_not_what_is_there():
    wanted = pack.missing(name.upper() for name in pack.NEEDED if name != "pydantic")
    assert {"pydantic", "pydantic-core"} <= set(wanted)
    assert "torch" not in wanted
