"""Results inside subgraphs and loops, and the bar of the whole queue."""

import re

import pytest
from playwright.sync_api import expect

from support.graphs import empty_store, in_a_loop, node_id, ui_node
from support.page import runs_of
from support.templates import load_on_demo_models

SPEED_UP, REPORT, AUTO = "SlipstreamSpeedUp", "SlipstreamTimingReport", "SlipstreamAutoCache"
STALE = "From other settings"
SET_ON_HOLDER = """([index, name, value]) => { app.graph.nodes.filter((it) => it.subgraph)[index]
    .widgets.find((widget) => widget.name === name).value = value }"""


def assert_stages_add_up(panel, entry):
    stages = panel.locator("[data-stage]").evaluate_all(
        "(parts) => Object.fromEntries(parts.map(({ dataset }) => [dataset.stage, +dataset.ms]))"
    )
    first, *_, last = (data["timestamp"] for _, data in entry["status"]["messages"])
    assert sum(stages.values()) == pytest.approx(last - first, rel=0.05)
    return stages


@pytest.mark.parametrize(
    ("name", "samplers"), [("image_z_image_turbo", 1), ("video_wan2_2_14B_t2v", 2)]
)
@pytest.mark.thorough(samplers=2)
def test_one_click_and_a_few_queues(comfy, server, name, samplers):
    empty_store(server)
    load_on_demo_models(comfy, name)
    comfy.speed_up()
    report, entry = comfy.panel(REPORT), comfy.queue()
    expect(report).to_contain_text("to check whether fewer would do")
    expect(report).to_contain_text("learning or measuring")
    assert_stages_add_up(report, entry)
    for _ in range(6):
        runs = runs_of(comfy.queue())
        if all(run["calls_reused"] for run in runs):
            break
    assert [run["calls_reused"] > 0 for run in runs] == [True] * samplers
    for run in runs:
        expect(report.get_by_text(run["cache"]["message"])).to_be_in_viewport(ratio=0.99)
    expect(report.get_by_text("end to end")).to_be_in_viewport(ratio=0.99)
    comfy.screenshot(name)
    comfy.page.wait_for_timeout(600)
    expect(report.locator(".slipstream-stale")).to_have_count(0)
    comfy.enter()
    comfy.look_at(SPEED_UP)
    expect(comfy.panel(SPEED_UP)).to_contain_text(runs[0]["cache"]["message"])
    expect(comfy.panel(SPEED_UP).locator(".slipstream-stale")).to_have_count(0)
    comfy.page.evaluate(SET_ON_HOLDER, [0, "fidelity", 35])
    expect(comfy.panel(SPEED_UP)).to_contain_text(STALE)
    ours = [node for node in comfy.prompt().values() if node["class_type"] == SPEED_UP]
    assert [node["inputs"]["fidelity"] for node in ours] == [35] * samplers


@pytest.mark.classic_is_enough
def test_the_bar_has_every_stage_and_names_a_model_that_was_loaded_again(comfy, demo, server):
    workflow = demo("flux_auto_cache", 20)
    ui_node(workflow, "KSampler")["widgets_values"][1] = "increment"
    ui_node(workflow, "EmptySD3LatentImage")["widgets_values"][2] = 8
    ui_node(workflow, "CLIPTextEncode")["widgets_values"] = [workflow["id"]]
    comfy.load(workflow)
    report, entry = comfy.panel(REPORT), comfy.queue()
    expect(report).to_contain_text("end to end")
    stages, (run,) = assert_stages_add_up(report, entry), runs_of(entry)
    assert len(stages) == 6 and stages["denoising"] >= run["total_ms"] - run["warmup_ms"] - 1
    whole = float(report.get_by_text("end to end").inner_text().split(", ")[1][:4])
    assert 1 < whole < run["estimated_speedup"]
    comfy.queue()
    expect(report).to_contain_text("end to end")
    expect(report).not_to_contain_text("Loaded again")
    server.client.request("POST", "/free", json={"unload_models": True})
    comfy.wait_until_idle()
    comfy.queue()
    expect(report).to_contain_text("had unloaded it: demo_flux.safetensors")


@pytest.mark.classic_is_enough
def test_a_node_with_no_widgets_and_a_switch_of_tabs_leave_a_result_fresh(comfy, demo):
    comfy.load(demo("flux_auto_cache"))
    other = comfy.tab()
    comfy.load(demo("flux_auto_cache"))
    own = comfy.tab()
    comfy.page.evaluate(
        """() => { const sampler = app.graph.findNodesByType("KSampler")[0];
            const added = LiteGraph.createNode("ConditioningZeroOut");
            app.graph.add(added);
            sampler.getInputNode(sampler.findInputSlot("negative")).connect(0, added, 0);
            added.connect(0, sampler, "negative") }"""
    )
    comfy.queue()
    comfy.switch_to(other)
    comfy.switch_to(own)
    expect(comfy.panel(AUTO)).to_contain_text("reused")
    expect(comfy.panel(AUTO)).not_to_contain_text("From ")


@pytest.mark.classic_is_enough
def test_two_instances_of_a_subgraph_each_keep_their_own_result(comfy, server):
    load_on_demo_models(comfy, "image_z_image_turbo")
    comfy.page.evaluate(
        """() => { const holder = app.graph.nodes.find((node) => node.subgraph);
            const [twin, save] = [holder.type, "SaveImage"].map((t) => LiteGraph.createNode(t));
            for (const [index, node] of [twin, save].entries()) {
                node.pos = [2000 + 600 * index, 2000];
                app.graph.add(node);
            }
            holder.widgets.forEach((widget, i) => (twin.widgets[i].value = widget.value));
            twin.connect(0, save, 0) }"""
    )
    comfy.page.evaluate(SET_ON_HOLDER, [1, "steps", 6])
    comfy.speed_up()
    ours = [key for key, node in comfy.prompt().items() if node["class_type"] == SPEED_UP]
    assert len(ours) == 2 and len({key.split(":")[1] for key in ours}) == 1
    comfy.queue()
    comfy.page.evaluate(SET_ON_HOLDER, [1, "text", "a blue box"])
    for index, key in enumerate(ours):
        comfy.enter(index)
        comfy.look_at(SPEED_UP)
        expect(comfy.panel(SPEED_UP).locator(".slipstream-message")).to_contain_text(
            [f"#{key.split(':')[0]}:3"]
        )
        expect(comfy.panel(SPEED_UP).locator(".slipstream-message")).to_have_count(1)
        expect(comfy.panel(SPEED_UP).get_by_text(STALE)).to_have_count(index)
    comfy.page.evaluate("app.graph.nodes.filter((node) => node.subgraph)[1].mode = 4")
    comfy.page.evaluate(SET_ON_HOLDER, [0, "text", "a green ring"])
    comfy.queue()
    for index, key in enumerate(ours):
        comfy.enter(index)
        messages = comfy.panel(SPEED_UP).locator(".slipstream-message")
        expect(messages).to_have_text([re.compile(f"#{key.split(':')[0]}:3")])
        expect(comfy.panel(SPEED_UP).get_by_text("was turned off")).to_have_count(index)


@pytest.mark.classic_is_enough
def test_the_passes_of_a_loop_show_on_the_nodes_that_were_copied(comfy, example):
    prompt = in_a_loop(example("flux_auto_cache", "KSampler.steps=10", "KSampler.seed=25"), 3)
    comfy.load(None)
    comfy.page.evaluate("(prompt) => app.loadApiJson(prompt, 'loop')", prompt)
    comfy.page.wait_for_function("app.extensionManager.workflow.activeWorkflow.filename == 'loop'")
    assert len(runs_of(comfy.queue())) == 3
    title = f"KSampler #{node_id(prompt, 'KSampler')}"
    for kind, part in ((AUTO, ".slipstream-message"), (REPORT, ".slipstream-run")):
        comfy.look_at(kind)
        expect(comfy.panel(kind).locator(part)).to_contain_text([title] * 3)
        expect(comfy.panel(kind)).not_to_contain_text(STALE)
    comfy.set("KSampler", "steps", 11)
    expect(comfy.panel(REPORT)).to_contain_text(STALE)
