"""A new speed-up and a new family need no change in runtime/."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from slipstream.harness.cli import run_command
from slipstream.harness.demo.swap import DEMO_SERVER
from slipstream.harness.server import running_server
from slipstream.nodes.measure_fidelity import MeasureFidelity
from slipstream.runtime.methods.teacache import TeaCacheConfig, TeaCacheMethod
from slipstream.runtime.models.family import DOUBLE, Family
from slipstream.runtime.models.registry import FAMILIES
from slipstream.runtime.sampling.plan import with_method
from support import repeat_pack
from support.graphs import WORKFLOWS, with_old_node
from support.models import auto_cache, cache_dit, learning, sample, shared_model, teacache
from support.repeat_pack import Repeat
from support.zoo import job_for, specimen_model

pytestmark = pytest.mark.older_comfyui


class Cosmos(Family):
    name = "Toy Cosmos"
    classes = ("cosmos.predict2.MiniTrainDIT",)
    stacks = {DOUBLE: "blocks"}  # noqa: RUF012
    parameters = {DOUBLE: {"img": "x_B_T_H_W_D"}}  # noqa: RUF012


def test_a_new_speed_up(caplog):
    model = shared_model("wan")
    with caplog.at_level("INFO"):
        plain, repeated = sample(model), sample(with_method(model, Repeat(3)))
    assert repeated.reused_steps == [2, 5]
    assert repeated.blocks == repeated.run["blocks_run"] == plain.blocks * 2 // 3
    assert 0 < repeated.error(plain) < 0.5
    assert repeated.run["repeat"] == {
        "message": "Repeat: repeated 2 steps.",
        "warning": False,
        "warnings": [],
    }
    assert "Slipstream Repeat: repeated 2 steps." in caplog.text


@pytest.mark.usefixtures("profiles")
def test_a_new_speed_up_is_timed_measured_and_turned_off_for_learning():
    model = shared_model("wan")
    repeating = with_method(model, Repeat(3))
    run = sample(MeasureFidelity.execute(repeating)[0]).run
    assert 0 < run["fidelity"]["psnr"] < 80 and run["estimated_speedup"] is not None
    for both in (learning(repeating), with_method(learning(model), Repeat(3))):
        assert sample(both).equals(sample(model))


@pytest.mark.devices("cpu")
@pytest.mark.slow
def test_slipstream_check_bypasses_a_new_speed_up(pytestconfig, tmp_path, capsys):
    workflow = json.loads((WORKFLOWS / "flux_teacache.json").read_bytes())
    (tmp_path / "flux.json").write_text(json.dumps(with_old_node(workflow, "Repeat", [2])))
    options = replace(
        DEMO_SERVER, cpu=True, packs=(*DEMO_SERVER.packs, *map(Path, repeat_pack.__path__))
    )
    flags = "--demo-models --require-skips --set KSampler.steps=4"
    with running_server(pytestconfig.host, options) as server:
        places = [tmp_path / "flux.json", "--url", server.client.url, "--output", tmp_path / "out"]
        assert run_command(["check", *map(str, places), *flags.split()]) == 0
    assert "Repeat: repeated 2 steps." in capsys.readouterr().out
    base = json.loads((tmp_path / "out" / "base" / "run.json").read_bytes())
    assert "Repeat" not in {node["class_type"] for node in base["prompt"].values()}


def test_methods_nest_as_they_say_and_not_as_they_are_wired():
    model = shared_model("wan")
    orders = (auto_cache(with_method(model, Repeat(3))), with_method(auto_cache(model), Repeat(3)))
    first, second = (sample(each, 14) for each in orders)
    assert first.equals(second) and "unforeseen" not in first.message


def test_a_plan_holds_several_methods():
    both = sample(teacache(with_method(shared_model("wan"), Repeat(5))), 12)
    assert {"forecast", "below_threshold"} <= {call["reason"] for call in both.calls}
    assert both.blocks == both.run["blocks_run"]
    assert both.run["repeat"] and both.run["cache"]


def test_two_methods_cannot_both_skip_blocks():
    class Second(TeaCacheMethod):
        slot = "second"

    with pytest.raises(ValueError, match="Cache-DiT and TeaCache would both skip"):
        sample(with_method(cache_dit(shared_model("wan")), Second(TeaCacheConfig())))


def test_a_new_family(cached):
    model, job = specimen_model("Cosmos Predict2"), job_for("Cosmos Predict2")
    FAMILIES.append(Cosmos)
    try:
        never, often = sample(cached(model, 1e-9), **job), sample(cached(model), **job)
    finally:
        FAMILIES.remove(Cosmos)
    assert never.equals(sample(model, **job))
    assert often.run["model"]["family"] == "Toy Cosmos"
    assert often.blocks == often.run["blocks_run"] < never.blocks
    assert "not a known one" not in often.message
