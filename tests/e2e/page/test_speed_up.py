"""Speed Up through a real server: in the page, in a saved picture, and over the API."""

import io
import json
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect

from slipstream.harness.cli import run_command
from slipstream.harness.workflow import to_prompt
from support.graphs import SAMPLES, node_id, ui_node
from support.page import runs_of

NODE = "SlipstreamSpeedUp"
pytestmark = pytest.mark.classic_is_enough


@pytest.fixture
def store(server):
    folder = server.folder / "models" / "slipstream" / "speed_up"
    shutil.rmtree(folder, ignore_errors=True)
    return folder


@pytest.fixture
def workflow(demo):
    workflow = demo("flux_speed_up", 16)
    ui_node(workflow, "EmptySD3LatentImage")["widgets_values"][2] = 1
    ui_node(workflow, NODE)["widgets_values"][0] = 25.0
    return workflow


def saved_png(server, entry):
    file, *_ = next(output["images"] for output in entry["outputs"].values() if "images" in output)
    return server.client.request("GET", "/view", params=file).content


def drop(comfy, png, name):
    comfy.page.evaluate(
        "([b, name]) => app.handleFile(new File([new Uint8Array(b)], name, {type: 'image/png'}))",
        [list(png), f"{name}.png"],
    )


def test_a_picture_travels_and_the_node_shows_its_curve_and_forgets(comfy, server, store, workflow):
    ui_node(workflow, "KSampler")["widgets_values"][1] = "increment"
    comfy.load(workflow)
    comfy.look_at(NODE)
    for queue in (1, 2, 3):
        comfy.queue()
        expect(comfy.panel(NODE)).to_contain_text(f"learning, {queue} of about 3")
    comfy.set(NODE, "plan", "")  # So the picture's plan can come only from the server.
    entry = comfy.queue()
    (first,), png = runs_of(entry), saved_png(server, entry)
    expect(comfy.panel(NODE)).to_contain_text("This picture should have about")
    expect(comfy.panel(NODE)).not_to_contain_text("From other settings")
    assert ui_node(comfy.saved(), NODE)["widgets_values"][1].startswith("carried:")
    comfy.screenshot("speed-up")

    comfy.panel(NODE).get_by_role("button", name="Forget").click()
    expect(comfy.panel(NODE)).to_contain_text("Queue the workflow")
    assert not list(store.glob("*.json"))

    comfy.reload()
    drop(comfy, png, "b")
    comfy.look_at(NODE)
    expect(comfy.panel(NODE).locator("circle")).to_have_count(len(first["cache"]["expected"]))
    entry = comfy.queue()
    (again,) = runs_of(entry)
    assert again["cache"]["state"] == "carried" and not list(store.glob("*.json"))
    assert again["calls_reused"] == first["calls_reused"] > 0
    pictures = (Image.open(io.BytesIO(each)).tobytes() for each in (png, saved_png(server, entry)))
    assert len(set(pictures)) == 1


def test_history_has_the_fields_and_takes_a_pin_back(server, store, workflow):
    prompt = to_prompt(workflow, server.client.object_info)
    del prompt[node_id(prompt, "SlipstreamTimingReport")]
    inputs, sampler = (prompt[node_id(prompt, kind)]["inputs"] for kind in (NODE, "KSampler"))

    def queued(seed):
        sampler["seed"] = seed
        key = server.client.execute(prompt, 60).prompt_id
        while not (history := server.client.get(f"/history/{key}")):
            pass
        return history[key]["prompt"][3]["slipstream_speed_up"][0], saved_png(server, history[key])

    *_, (report, png) = map(queued, range(4))
    assert report["evaluations"] < report["plain_evaluations"] and report["estimate"] > 25
    saved = json.loads(Image.open(io.BytesIO(png)).info["prompt"])
    assert saved[report["node"]]["inputs"]["plan"].startswith("carried:")
    shutil.rmtree(store)
    inputs["plan"] = report["plan"]
    pinned, again = queued(3)
    assert pinned["state"] == "pinned"
    assert Image.open(io.BytesIO(again)).tobytes() == Image.open(io.BytesIO(png)).tobytes()


def test_check_and_a_sweep_let_it_settle_first(server, store, workflow, tmp_path):
    (tmp_path / "w.json").write_text(json.dumps(workflow))
    common = [str(tmp_path / "w.json"), "--url", server.client.url, "--output"]
    assert run_command(["run", *common, str(tmp_path / "sweep"), "--seeds", "2"]) == 0
    results = [json.loads(path.read_bytes()) for path in tmp_path.glob("sweep/runs/*/run.json")]
    assert [result["runs"][0]["cache"]["state"] for result in results] == ["carried"] * 2
    shutil.rmtree(store)
    assert run_command(["check", *common, str(tmp_path / "check"), "--require-skips"]) == 0
    base = json.loads((tmp_path / "check" / "base" / "run.json").read_bytes())
    assert base["runs"][0]["cache"] is None


def test_auto_cache_offers_the_profiles_that_exist(comfy, demo, server):
    folder = server.folder / "models" / "slipstream"
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(SAMPLES / "profile_v1.json", folder / "R&D; one.json")
    comfy.load(demo("flux_auto_cache"))
    comfy.choose("SlipstreamAutoCache", "Use the profile R&D; one")
    assert ui_node(comfy.saved(), "SlipstreamAutoCache")["widgets_values"][1] == "R&D; one"


def test_seed_hunting_ends_with_the_chosen_seed_s_plain_picture(comfy, demo, server, store):
    workflow = demo("flux_seed_hunt", 16)
    ui_node(workflow, "KSampler")["widgets_values"][1] = "increment"
    comfy.load(workflow)
    *_, chosen, _ = (comfy.queue() for _ in range(5))
    drop(comfy, saved_png(server, chosen), "chosen")
    comfy.page.evaluate(f"app.graph.findNodesByType('{NODE}')[0].mode = 4")
    (draft,), (final,) = runs_of(chosen), runs_of(comfy.queue())
    assert draft["calls_reused"] > 0 == final["calls_reused"]
    assert final["settings"] == draft["settings"]
