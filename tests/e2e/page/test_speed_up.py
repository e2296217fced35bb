"""Speed Up through a real server: in the page, in a saved picture, and over the API."""

import io
import json
import shutil
import time

import pytest
from PIL import Image
from playwright.sync_api import expect

from slipstream.harness.workflow import to_prompt
from support.graphs import SAMPLES, empty_store, node_id, ui_node
from support.page import runs_of

NODE, SAVED = "SlipstreamSpeedUp", "slipstream_plan"
pytestmark = pytest.mark.classic_is_enough


@pytest.fixture
def store(server):
    return empty_store(server)


@pytest.fixture
def workflow(demo):
    workflow = demo("flux_speed_up", 20)
    ui_node(workflow, "EmptySD3LatentImage")["widgets_values"][2] = 1
    return workflow


def saved_png(server, entry):
    file, *_ = next(output["images"] for output in entry["outputs"].values() if "images" in output)
    return server.client.request("GET", "/view", params=file).content


def drop(comfy, png, name):
    comfy.page.evaluate(
        "([b, name]) => app.handleFile(new File([new Uint8Array(b)], name, {type: 'image/png'}))",
        [list(png), f"{name}.png"],
    )


def as_another_machine(server):
    empty_store(server)
    server.client.request("POST", "/free", json={"free_memory": True})
    # ComfyUI drops its results after the next queue at the latest.
    server.client.execute({"1": {"class_type": "OddModel", "inputs": {}}}, 60)


def pixels(png):
    return Image.open(io.BytesIO(png)).tobytes()


def test_a_picture_travels_and_the_node_shows_its_curve_and_forgets(comfy, server, store, workflow):
    ui_node(workflow, "KSampler")["widgets_values"][1] = "increment"
    comfy.load(workflow)
    comfy.look_at(NODE)
    panel, entry = comfy.panel(NODE), comfy.queue()
    (first,), png = runs_of(entry), saved_png(server, entry)
    expect(panel).to_contain_text("computed 10 of 20 steps")
    expect(panel).to_contain_text("on this model, checks included")
    expect(panel).not_to_contain_text("From other settings")
    expect(panel).to_contain_text("Export (API) takes along only what is in plan")
    node = ui_node(comfy.saved(), NODE)
    assert node["widgets_values"][1] == "" and node["properties"][SAVED].startswith("carried:")
    panel.get_by_role("button", name="Put into plan").click()
    expect(panel).not_to_contain_text("Export (API)")
    assert comfy.prompt()[str(node["id"])]["inputs"]["plan"] == node["properties"][SAVED]
    comfy.screenshot("speed-up")

    def forget(answer):
        panel.get_by_role("button", name="Forget").click()
        comfy.page.get_by_role("dialog").get_by_role("button", name=answer).click()
        expect(comfy.page.get_by_role("dialog")).to_have_count(0)

    forget("Cancel")
    with comfy.page.route("**/forget", lambda route: route.fulfill(status=500, body="It is down")):
        forget("Confirm")
        expect(comfy.page.get_by_text("It is down", exact=True)).to_be_visible()
    comfy.errors[:] = [error for error in comfy.errors if "500" not in error]
    assert list(store.glob("*.json")) and ui_node(comfy.saved(), NODE)["widgets_values"][1]
    forget("Confirm")
    expect(panel).to_contain_text("Queue the workflow")
    assert not list(store.glob("*.json"))

    as_another_machine(server)
    drop(comfy, png, "b")
    comfy.look_at(NODE)
    # A plan holds the scores but not the unchecked runs, so its curve may differ by a point.
    plan = first["cache"]["carried_plan"]
    (points,) = server.client.request("POST", "/slipstream/speed_up/curves", data=plan).json()
    assert abs(len(points) - len(first["cache"]["expected"])) <= 1 < len(points)
    expect(comfy.panel(NODE).locator("circle")).to_have_count(len(points))
    entry = comfy.queue()
    assert runs_of(entry)[0]["cache"]["state"] == "carried"
    assert pixels(saved_png(server, entry)) == pixels(png)


ADD_A_SECOND_STAGE = """() => { const find = (type) => app.graph.findNodesByType(type)[0];
    const [first, second] = [find("KSampler"), LiteGraph.createNode("KSampler")];
    app.graph.add(Object.assign(second, { title: "Second" }));
    for (const name of ["model", "positive", "negative"])
        first.getInputNode(first.findInputSlot(name)).connect(0, second, name);
    first.connect(0, second, "latent_image");
    for (const type of ["VAEDecode", "SlipstreamTimingReport"]) second.connect(0, find(type), 0);
    first.widgets.forEach(({ value }, index) => (second.widgets[index].value = value));
    second.widgets[2].value = 12;
    app.graph.updateExecutionOrder();
    window.denoise = second.widgets.find(({ name }) => name === "denoise") }"""
UNDO_STEPS = """() => { window.dispatchEvent(new MouseEvent("mouseup"));
    return app.extensionManager.workflow.activeWorkflow.changeTracker.undoQueue.length }"""


def test_changes_to_a_second_stage_never_sample_the_first_again(comfy, server, store, workflow):
    comfy.load(workflow)
    comfy.page.evaluate(ADD_A_SECOND_STAGE)
    pngs, counts = [], []
    for denoise in (0.6, 0.3, 0.4, 0.8):
        comfy.page.evaluate("(value) => (denoise.value = value)", denoise)
        steps, entry = comfy.page.evaluate(UNDO_STEPS), comfy.queue()
        reports = entry["prompt"][3]["slipstream_speed_up"]
        expect(comfy.panel(NODE)).to_contain_text(reports[-1]["message"])
        assert comfy.page.evaluate(UNDO_STEPS) == steps
        assert len({report["plan"] for report in reports}) == 1
        pngs.append(saved_png(server, entry))
        counts.append(len(reports))
    assert counts == [2, 1, 1, 1]
    files = len(list((server.folder / "output").rglob("*.png")))
    comfy.queue()
    saved = comfy.saved()
    comfy.reload()
    comfy.load(saved)
    assert "slipstream_speed_up" not in comfy.queue()["prompt"][3]
    assert len(list((server.folder / "output").rglob("*.png"))) == files
    for index, png in enumerate(pngs[1:]):
        as_another_machine(server)
        drop(comfy, png, f"stage {index}")
        entry = comfy.queue()
        assert len(entry["prompt"][3]["slipstream_speed_up"]) == 2
        assert pixels(saved_png(server, entry)) == pixels(png)
    comfy.load(comfy.saved())
    comfy.look_at(NODE)
    names = comfy.panel(NODE).locator(".slipstream-curve .slipstream-title")
    expect(names).to_contain_text(["20 steps", "12 steps"])


def test_a_png_has_the_plan_beside_inputs_that_are_as_they_were_queued(server, store, workflow):
    prompt = to_prompt(workflow, server.client.object_info)
    key = node_id(prompt, NODE)
    body = {"prompt": prompt, "extra_data": {"extra_pnginfo": {"workflow": workflow}}}
    queued = server.client.request("POST", "/prompt", json=body).json()["prompt_id"]
    while not (history := server.client.get(f"/history/{queued}")):
        time.sleep(0.05)
    info = Image.open(io.BytesIO(saved_png(server, history[queued]))).info
    node, ran = (
        ui_node(saved := json.loads(info["workflow"]), NODE),
        json.loads(info["prompt"])[key],
    )
    assert ran["inputs"] == prompt[key]["inputs"] and node["widgets_values"][1] == ""
    assert ran["_meta"][SAVED] == node["properties"][SAVED] != ""
    assert to_prompt(saved, server.client.object_info)[key]["_meta"][SAVED] == ran["_meta"][SAVED]


def test_forget_empties_every_speed_up_of_a_reopened_workflow(comfy, server, store, workflow):
    comfy.load(workflow)
    comfy.queue()
    expect(comfy.panel(NODE).get_by_role("button", name="Put into plan")).to_be_visible()
    saved = comfy.saved()
    node = ui_node(saved, NODE)
    node["widgets_values"][1] = node["properties"][SAVED]  # Version 0.3 kept it here.
    saved["nodes"].append(node | {"id": 99, "pos": [0, 2000], "inputs": [], "outputs": []})
    comfy.load(saved)
    comfy.look_at(NODE)
    comfy.panel(NODE).get_by_role("button", name="Forget").click()
    comfy.page.get_by_role("dialog").get_by_role("button", name="Confirm").click()
    expect(comfy.page.get_by_role("button", name="Forget")).to_have_count(0)
    assert "carried:" not in json.dumps(comfy.saved()) and not list(store.glob("*.json"))


def test_auto_cache_offers_the_profiles_that_exist(comfy, demo, server):
    folder = server.folder / "models" / "slipstream"
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(SAMPLES / "profile_v1.json", folder / "R&D; one.json")
    comfy.load(demo("flux_auto_cache"))
    comfy.choose("SlipstreamAutoCache", "Use the profile R&D; one")
    assert ui_node(comfy.saved(), "SlipstreamAutoCache")["widgets_values"][1] == "R&D; one"


def test_seed_hunting_ends_with_the_chosen_seed_s_plain_picture(comfy, demo, server, store):
    workflow = demo("flux_seed_hunt", 20)
    ui_node(workflow, "KSampler")["widgets_values"][1] = "increment"
    comfy.load(workflow)
    comfy.look_at(NODE)
    (draft,), plain = (
        runs_of(entry := comfy.queue()),
        comfy.panel(NODE).get_by_text("this one plainly"),
    )
    (final,) = runs_of(again := comfy.queue(plain.click, press="0"))
    assert draft["calls_reused"] > 0 == final["calls_reused"]
    assert final["settings"] == draft["settings"]
    assert ui_node(comfy.saved(), "KSampler")["widgets_values"][0] == draft["settings"]["seed"] + 1
    png = saved_png(server, again)
    assert pixels(png) != pixels(saved_png(server, entry))
    drop(comfy, png, "plain")
    assert ui_node(comfy.saved(), NODE)["mode"] == 4
