"""The page says only what it knows, also where no event told it."""

import pytest
from playwright.sync_api import expect

from support.graphs import empty_store, ui_node
from support.page import runs_of

AUTO, TIMING, REPORT = "SlipstreamAutoCache", "SlipstreamStepTiming", "SlipstreamTimingReport"
LOADER, MEASURE = "SlipstreamSequenceParallelLoader", "SlipstreamMeasureFidelity"
DISPLACED, FADED = "took its place", ".slipstream-stale"
pytestmark = pytest.mark.classic_is_enough


def bypass(comfy, *kinds):
    for kind in kinds:
        comfy.page.evaluate(f"app.graph.findNodesByType('{kind}')[0].mode = 4")


def test_the_loader_on_one_device_says_that_it_loaded_plainly(comfy, demo):
    for _ in range(2):  # The second time, ComfyUI reuses the model.
        comfy.load(demo("flux_sequence_parallel", 2))
        comfy.set(LOADER, "devices", "auto")
        comfy.queue()
        expect(comfy.panel(REPORT)).to_contain_text("The whole queue")
        expect(comfy.panel(LOADER)).to_contain_text("Loaded plainly")
        expect(comfy.panel(LOADER)).not_to_contain_text(DISPLACED)


def test_after_a_reload_in_mid_queue_it_asks_for_the_run_that_it_missed(comfy, demo, server):
    comfy.load(demo("flux_auto_cache"))
    comfy.page.evaluate(
        """() => { const find = (type) => app.graph.findNodesByType(type)[0];
            const wait = LiteGraph.createNode("WaitForFile");
            app.graph.add(wait);
            find("VAEDecode").connect(0, wait, 0);
            wait.connect(0, find("SaveImage"), 0) }"""
    )
    workflow = comfy.saved()
    comfy.page.evaluate("app.queuePrompt(0)")
    try:
        expect(comfy.panel(AUTO)).to_contain_text("reused")
        comfy.reload()
        comfy.load(workflow)
    finally:
        (server.folder / "output" / "go on").touch()
    expect(comfy.panel(AUTO)).to_contain_text("reused")
    expect(comfy.panel(AUTO)).not_to_contain_text(DISPLACED)


def test_queueing_another_branch_leaves_this_one_s_result(comfy, demo):
    comfy.load(demo("flux_cached_vs_uncached", 12))
    cached, plain = sorted(runs_of(comfy.queue()), key=lambda run: run["cache"] is None)
    comfy.page.evaluate(
        """(id) => { const sampler = app.graph.getNodeById(id);
            for (const each of app.graph.findNodesByType("KSampler"))
                each.widgets.find(({ name }) => name === "steps").value = 3;
            const decoder = sampler.getOutputNodes(0).find(({ type }) => type === "VAEDecode");
            const preview = LiteGraph.createNode("PreviewImage");
            app.graph.add(preview);
            decoder.connect(0, preview, 0);
            return app.queuePrompt(0, 1, [String(preview.id)]) }""",
        plain["sampler_node"],
    )
    comfy.wait_until_idle()
    expect(comfy.panel(TIMING).locator("[data-state]")).to_have_count(3)
    expect(comfy.panel("SlipstreamCacheDiT")).to_contain_text(cached["cache"]["message"])
    expect(comfy.panel("SlipstreamCacheDiT")).not_to_contain_text(DISPLACED)


def test_a_cancelled_queue_has_no_bar(comfy, demo, server):
    workflow = demo("flux_teacache", 900)
    ui_node(workflow, "SlipstreamTeaCache")["widgets_values"][1] = 0  # so that it lasts
    comfy.load(workflow)
    comfy.page.evaluate("app.queuePrompt(0)")
    try:
        expect(comfy.panel(TIMING).locator("[data-index='2']")).to_have_count(1)
    finally:
        server.client.request("POST", "/interrupt", json={})
    expect(comfy.panel(REPORT)).to_contain_text("cancelled")
    comfy.wait_until_idle()
    expect(comfy.panel(REPORT)).not_to_contain_text("The whole queue")


def test_bypassed_nodes_ask_for_no_queue_and_fade_no_fresh_bar(comfy, demo):
    comfy.load(demo("flux_auto_cache"))
    comfy.queue()
    bypass(comfy, AUTO, TIMING)
    comfy.queue()
    expect(comfy.panel(AUTO)).to_contain_text("From before this node was turned off")
    expect(comfy.panel(REPORT)).to_contain_text("The whole queue")
    for kind in (AUTO, REPORT):
        expect(comfy.panel(kind)).not_to_contain_text("Queue it again")
        expect(comfy.panel(kind).locator(FADED)).to_have_count(0)


def test_measure_fidelity_says_when_speed_up_fell_short(comfy, demo, server):
    """It decodes with far more contrast than the VAE that Speed Up has, and so scores lower."""
    empty_store(server)
    workflow = demo("flux_speed_up", 20)
    ui_node(workflow, "SlipstreamSpeedUp")["widgets_values"][0] = 30
    comfy.load(workflow)
    comfy.page.evaluate(
        """(kind) => { const [sampler] = app.graph.findNodesByType("KSampler");
            const [measure, vae] = [kind, "ContrastVae"].map((t) => LiteGraph.createNode(t));
            for (const node of [measure, vae]) app.graph.add(node);
            sampler.getInputNode(0).connect(0, measure, 0);
            app.graph.findNodesByType("DemoVAELoader")[0].connect(0, vae, 0);
            vae.connect(0, measure, 1);
            measure.connect(0, sampler, 0) }""",
        MEASURE,
    )
    (run,) = runs_of(comfy.queue())
    assert run["fidelity"]["psnr"] < 30
    comfy.look_at(MEASURE)
    expect(comfy.panel(MEASURE).locator(".slipstream-warning")).to_contain_text("under the 30 dB")
