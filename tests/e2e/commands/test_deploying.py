"""Speed Up without a browser: the flag, the file that it writes, the gates and the API."""

import json
import random
import re
from pathlib import Path

import pytest

from slipstream.harness.cli import run_command
from slipstream.harness.demo.standins import words
from slipstream.harness.graphs.conversion import converted
from slipstream.harness.graphs.speeding_up import sped_up
from slipstream.harness.host import PACK_ROOT
from slipstream.harness.workflow import read_workflow
from support.graphs import WORKFLOWS, empty_store, node_id, ui_node
from support.templates import FOLDER

NODE = "SlipstreamSpeedUp"
SMALL = ("KSampler.steps=20", "EmptySD3LatentImage.batch_size=1")


def setting(*settings):
    return [word for each in settings for word in ("--set", each)]


def reports(result):
    return [run["cache"] for run in result["runs"]]


@pytest.fixture
def plain(example):
    """A user's prompt, with none of our nodes."""
    prompt = example("flux_auto_cache", *SMALL)
    sampler, loader = (node_id(prompt, kind) for kind in ("KSampler", "UNETLoader"))
    prompt[sampler]["inputs"]["model"] = [loader, 0]
    prompt[node_id(prompt, "VAEDecode")]["inputs"]["samples"] = [sampler, 0]
    return {k: node for k, node in prompt.items() if "Slipstream" not in node["class_type"]}


@pytest.fixture
def check(server, capsys, tmp_path):
    def run(prompt, *flags):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        path.write_text(json.dumps(prompt))
        place = ("--url", server.client.url, "--output", str(path.with_suffix("")))
        code = run_command(["check", str(path), *place, "--json", *map(str, flags)])
        return code, json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("name", "latent"),
    [
        pytest.param(
            "flux_dev_full_text_to_image", "EmptySD3LatentImage", marks=pytest.mark.thorough
        ),
        ("image_z_image_turbo", "EmptySD3LatentImage"),
        pytest.param("video_wan2_2_14B_t2v", "EmptyHunyuanLatentVideo", marks=pytest.mark.thorough),
    ],
)
def test_an_official_template_becomes_a_file_that_is_fast_at_once(server, run_json, name, latent):
    empty_store(server)
    common = ("--demo-models", *setting(f"{latent}.batch_size=1"))
    code, result = run_json(FOLDER / f"{name}.json", "--speed-up", *common)
    assert code == 0, result
    assert result["work"]["learning"] > result["work"]["plain"] > result["work"]["done"]
    (file,) = result["sped_up"]
    assert "nodes" in read_workflow(PACK_ROOT / file)
    empty_store(server)
    noise = next(
        key for key, n in result["prompt"].items() if {"seed", "noise_seed"} & {*n["inputs"]}
    )
    seed = "seed" if "seed" in result["prompt"][noise]["inputs"] else "noise_seed"
    texts = [
        (key, n["inputs"]) for key, n in result["prompt"].items() if "Encode" in n["class_type"]
    ]
    other = [f"{k}.{t}=blue box sand" for k, it in texts for t in ("text", "t5xxl") if t in it]
    other += f"{latent}.width=128", f"{noise}.{seed}=77"
    code, fresh = run_json(file, *common, *setting(*other))
    assert code == 0, fresh
    assert fresh["work"]["ratio"] > 1.3
    assert [each["extra_evaluations"] for each in reports(fresh)] == [0] * len(result["runs"])


def test_the_example_in_the_docs_and_what_its_two_plans_do(
    server, run_json, check, plain, tmp_path, capsys
):
    empty_store(server)
    page = (PACK_ROOT / "docs" / "speed-up.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", page, re.S)
    (tmp_path / "workflow_api.json").write_text(json.dumps(plain))
    exec(code.replace("http://127.0.0.1:8188", server.client.url), own := {})  # noqa: S102
    said, last = capsys.readouterr().out.splitlines()[-1], own["report"]
    later = last["later_evaluations"]
    assert said == last["message"]

    def on_a_fresh_worker(*settings):
        empty_store(server)
        return run_json("fast_api.json", *setting("KSampler.seed=99", *settings))[1]

    for plan in ("carried_plan", "plan"):
        (report,) = reports(on_a_fresh_worker(f"{NODE}.plan={last[plan]}"))
        assert report["evaluations"] + report["extra_evaluations"] <= later + 2 < 12
    assert on_a_fresh_worker("KSampler.steps=26", "KSampler.denoise=0.9")["work"]["ratio"] > 1.5
    error = on_a_fresh_worker("KSampler.steps=26", f"{NODE}.plan={last['plan']}")["error"]
    assert "20 steps" in error and "26" in error

    prompt = json.loads((tmp_path / "fast_api.json").read_bytes())
    assert check(prompt, "--fail-on-warning")[1]["failures"] == []
    prompt[node_id(prompt, "KSampler")]["inputs"]["steps"] = 10
    code, verdict = check(prompt, "--fail-on-warning")
    assert code == 1 and "its plan is of other settings" in verdict["failures"][0]


def test_check_gates_on_work_and_on_the_promise(server, check, plain):
    empty_store(server)
    code, verdict = check(plain, "--speed-up", 28, "--seeds", 3, "--min-less-work", 1.5)
    assert (code, len(verdict["outputs"])) == (0, 3), verdict
    assert verdict["less_work"] > 1.5 and verdict["too_few"]
    assert 28 < sorted(each["psnr"] for each in verdict["outputs"])[1] < 99
    code, verdict = check(
        plain, "--speed-up", "--seeds", 2, "--min-less-work", 19, "--min-psnr", 99
    )
    assert code == 1 and "not 19x or more" in verdict["failures"][0]
    assert len(verdict["failures"]) == 3


def test_a_batch_writes_an_api_file_and_counts_its_work(server, run_json, plain, tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps(plain))
    code, result = run_json("mine.json", "--speed-up", 22, "--seeds", 2)
    assert code == 0 and result["work"]["plain"] == 40 > 2 * result["work"]["done"]
    written = json.loads((tmp_path / result["sped_up"][0]).read_bytes())
    ours = written[node_id(written, NODE)]["inputs"]
    assert ours["fidelity"] == 22 and ours["plan"].startswith("carried:")


def write_cases(path, numbers):
    texts = (" ".join(map(random.Random(number).choice, words.KINDS)) for number in numbers)
    rows = (f"{text},{number}" for text, number in zip(texts, numbers, strict=True))
    path.write_text("\n".join(["Positive.text,KSampler.seed", *rows]))
    return path


def test_a_file_from_cases_is_fast_and_faithful_on_a_new_server(
    server, run_json, check, plain, tmp_path, pytestconfig, capsys
):
    empty_store(server)
    prompt = plain[node_id(plain, "KSampler")]["inputs"]["positive"][0]
    while "text" not in plain[prompt]["inputs"]:
        prompt = plain[prompt]["inputs"]["conditioning"][0]
    plain[prompt]["_meta"] = {"title": "Positive"}
    (tmp_path / "mine.json").write_text(json.dumps(plain))
    cases = write_cases(tmp_path / "learn.csv", range(6))
    code, result = run_json("mine.json", "--speed-up", 30, "--cases", cases)
    assert code == 0 and [each["case"] for each in result["results"]] == [1, 2, 3, 4, 5, 6]
    others, thorough = (
        write_cases(tmp_path / "new.csv", range(50, 60)),
        pytestconfig.getoption("thorough"),
    )
    if thorough:  # These start a server of their own.
        for file in (*result["sped_up"], *result["pinned"]):
            flags = ("--demo-models", "--cpu", *setting(*SMALL), "--cases", str(others))
            assert run_command(["run", file, *flags, "--output", f"{file}-out"]) == 0
            (first,) = Path(f"{file}-out").glob("runs/*-1-*/run.json")
            (report,) = reports(json.loads(first.read_bytes()))
            assert 2 * (report["evaluations"] + report["extra_evaluations"]) < 20
        capsys.readouterr()
    empty_store(server)
    code, verdict = check(json.loads(Path(*result["pinned"]).read_bytes()), "--cases", others)
    assert code == 0 and len(verdict["misses"]) <= 1 and not verdict["too_few"]
    assert verdict["less_work"] > 2 and len(verdict["outputs"]) == 10


def test_a_bypassed_node_is_turned_on_and_dpm_fast_is_served(server):
    info, workflow = server.client.object_info, read_workflow(WORKFLOWS / "flux_speed_up.json")
    before = converted(workflow, info)
    ui_node(workflow, NODE)["mode"] = 4
    ui_node(workflow, "KSampler")["widgets_values"][4] = "dpm_fast"
    before[node_id(before, "KSampler")]["inputs"]["sampler_name"] = "dpm_fast"
    assert converted(sped_up(workflow, info), info) == before


def test_the_flag_says_why_it_finds_nothing_to_do(run_json):
    _, result = run_json(WORKFLOWS / "flux_profile_learn.json", "--speed-up")
    assert "is learning a profile" in result["error"]
