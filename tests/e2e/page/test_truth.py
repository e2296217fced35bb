"""One server, used as a person does: several workflows, tabs, reloads and equal settings."""

import copy
import re
from dataclasses import replace

import psutil
import pytest
from playwright.sync_api import expect

from slipstream.harness.demo.swap import DEMO_SERVER
from slipstream.harness.server import running_server
from support.graphs import ui_node
from support.page import ComfyPage, runs_of

AUTO, TIMING, REPORT = "SlipstreamAutoCache", "SlipstreamStepTiming", "SlipstreamTimingReport"
MEASURE, LOADER = "SlipstreamMeasureFidelity", "SlipstreamSequenceParallelLoader"
EMPTY, OTHER_SETTINGS = "Queue the workflow", "From other settings"
pytestmark = pytest.mark.classic_is_enough


def renumbered(workflow, offset=100):
    workflow = copy.deepcopy(workflow)
    for node in workflow["nodes"]:
        node["id"] += offset
    for link in workflow["links"]:
        link[1], link[3] = link[1] + offset, link[3] + offset
    return workflow | {"last_node_id": workflow["last_node_id"] + offset}


def slow(workflow):
    ui_node(workflow, "EmptySD3LatentImage")["widgets_values"][2] = 24
    return workflow


def test_equal_settings_in_another_graph_show_on_that_graphs_nodes(comfy, demo):
    for workflow in (demo("flux_auto_cache", 14), renumbered(demo("flux_auto_cache", 14))):
        comfy.load(workflow)
        (run,) = runs_of(comfy.queue())
        assert run["cache_node"] == str(ui_node(workflow, AUTO)["id"])
        expect(comfy.panel(AUTO)).to_contain_text(run["cache"]["message"])
        expect(comfy.panel(TIMING).locator("[data-state]")).to_have_count(14)


def test_each_branch_gets_its_own_chart_after_a_like_workflow(comfy, demo):
    comfy.load(demo("flux_cache_dit", 12))
    comfy.queue()
    comfy.load(demo("flux_cached_vs_uncached", 12))
    cached, plain = sorted(runs_of(comfy.queue()), key=lambda run: run["cache"] is None)
    prompt = comfy.prompt()
    assert [cached["cache_node"], cached["timing_node"], plain["timing_node"]] == [
        prompt[cached["sampler_node"]]["inputs"]["model"][0],
        None,
        prompt[plain["sampler_node"]]["inputs"]["model"][0],
    ]
    titles = comfy.panel(TIMING).locator(".slipstream-title")
    expect(titles).to_have_text([re.compile(f"#{plain['sampler_node']} · no cache")])
    expect(comfy.panel("SlipstreamCacheDiT")).to_contain_text(cached["cache"]["message"])


def test_converting_to_a_subgraph_after_a_run(comfy, demo):
    comfy.load(demo("flux_auto_cache", 14))
    comfy.queue()
    comfy.set("KSampler", "seed", 77)
    comfy.page.evaluate(
        """(kind) => { window.subgraph = app.graph.convertToSubgraph(
            new Set(app.graph.nodes.filter((node) => node.type === kind))).subgraph }""",
        AUTO,
    )
    (run,) = runs_of(comfy.queue())
    assert ":" in run["cache_node"]
    comfy.page.evaluate(
        "app.canvas.openSubgraph(subgraph, app.graph.nodes.find((n) => n.subgraph))"
    )
    expect(comfy.panel(AUTO)).to_contain_text(run["cache"]["message"])
    expect(comfy.panel(AUTO)).not_to_contain_text("From ")


def test_a_graph_that_comfyui_need_not_sample_says_so(comfy, demo):
    workflow = demo("flux_auto_cache", 8)
    for _ in range(2):
        comfy.load(workflow)
        entry = comfy.queue()
    assert runs_of(entry) == []
    expect(comfy.panel(AUTO)).to_contain_text("may have reused an earlier result")


def test_an_edit_marks_the_result_and_undoing_it_clears_that(comfy, demo):
    comfy.load(demo("flux_auto_cache", 14))
    comfy.queue()
    comfy.set("SaveImage", "filename_prefix", "after the sampler")
    comfy.page.wait_for_timeout(1000)
    expect(comfy.panel(TIMING)).not_to_contain_text("From ")
    comfy.set(AUTO, "speedup", 3)
    for kind in (AUTO, TIMING, REPORT):
        expect(comfy.panel(kind)).to_contain_text(OTHER_SETTINGS)
    comfy.screenshot("edited")
    comfy.set(AUTO, "speedup", 2)
    expect(comfy.panel(TIMING)).not_to_contain_text("From ")


def test_an_earlier_picture_or_the_template_again_shows_no_numbers(
    comfy, demo, server, tmp_path, pytestconfig
):
    workflow = demo("flux_auto_cache", 14)
    ui_node(workflow, "KSampler")["widgets_values"][1] = "increment"
    comfy.load(workflow)
    outputs = comfy.queue()["outputs"].values()
    server.client.download(
        next(o for o in outputs if "images" in o)["images"][0], tmp_path / "a.png"
    )
    comfy.queue()
    expect(comfy.panel(AUTO)).to_contain_text("The seed has changed since")
    first = comfy.tab()
    comfy.page.set_input_files("#comfy-file-input", tmp_path / "a.png")
    comfy.page.wait_for_function("app.extensionManager.workflow.activeWorkflow.filename == 'a'")
    for reopen in (lambda: None, lambda: comfy.load(workflow)):
        reopen()
        comfy.page.wait_for_timeout(1000)
        # The same id is what could mislead. Newer front ends give each tab its own.
        assert comfy.saved()["id"] == workflow["id"] or pytestconfig.getoption("--front-end")
        for kind in (AUTO, REPORT):
            expect(comfy.panel(kind)).to_contain_text(EMPTY)
    comfy.switch_to(first)
    expect(comfy.panel(REPORT).locator("[data-state]")).to_have_count(14)


def test_a_report_lands_in_the_tab_that_queued_it(comfy, demo):
    workflow = slow(demo("flux_auto_cache", 20))
    ui_node(workflow, "KSampler")["widgets_values"][1] = "increment"
    comfy.load(workflow)
    other = comfy.tab()
    comfy.load(workflow)  # the same id, as when a template is opened twice
    queued_from = comfy.tab()
    comfy.page.evaluate("app.queuePrompt(0, 2)")
    comfy.switch_to(other)
    comfy.wait_until_idle()
    for kind in (AUTO, REPORT):
        expect(comfy.panel(kind)).to_contain_text(EMPTY)
    comfy.switch_to(queued_from)
    expect(comfy.panel(REPORT)).to_contain_text("Total time")


def test_a_prompt_from_the_api_shows_nowhere(comfy, demo, example, server):
    comfy.load(demo("flux_auto_cache"))
    prompt = example("flux_auto_cache", "KSampler.steps=8", "KSampler.seed=4321")
    assert server.client.request("POST", "/prompt", json={"prompt": prompt}).ok  # goes to all pages
    comfy.wait_until_idle()
    expect(comfy.panel(AUTO)).to_contain_text(EMPTY)


def test_a_reload_in_mid_run_and_then_a_cancel(comfy, demo, server):
    workflow = slow(demo("flux_teacache", 400))
    ui_node(workflow, "SlipstreamTeaCache")["widgets_values"][1] = 0  # so that it lasts
    comfy.load(workflow)
    comfy.page.evaluate("app.queuePrompt(0)")
    try:
        expect(comfy.panel(TIMING).locator("[data-index='5']")).to_have_count(1)
        comfy.reload()
        comfy.load(workflow)
        bars = comfy.panel(TIMING).locator("[data-state]")
        expect(bars.first).to_be_attached()
        index, column = bars.first.evaluate(
            "(bar) => [+bar.dataset.index, [...bar.parentNode.children].indexOf(bar)]"
        )
        assert index == column > 5
        said = comfy.panel("SlipstreamTeaCache").inner_text()
        assert int(said.split(": ")[1].split()[0]) > index
    finally:
        server.client.request("POST", "/interrupt", json={})
    for kind in (TIMING, "SlipstreamTeaCache"):
        expect(comfy.panel(kind)).to_contain_text("cancelled")
        expect(comfy.panel(kind)).not_to_contain_text("sampling")
        expect(comfy.panel(kind)).not_to_contain_text("steps done")


def test_a_server_that_dies_in_mid_run(browser, demo, pytestconfig):
    with (
        running_server(pytestconfig.host, replace(DEMO_SERVER, cpu=True)) as own,
        browser.new_context() as context,
    ):
        comfy = ComfyPage(context.new_page(), own, False, None)
        comfy.load(slow(demo("flux_auto_cache", 300)))
        comfy.page.evaluate("app.queuePrompt(0)")
        expect(comfy.panel(TIMING)).to_contain_text("sampling")
        psutil.Process(own.pid).kill()
        expect(comfy.panel(TIMING)).to_contain_text("connection to ComfyUI was lost")
        expect(comfy.panel(TIMING)).not_to_contain_text("sampling")
        expect(comfy.panel(AUTO)).to_contain_text("stopped after")


def test_the_loader_says_what_it_is_doing_and_drops_its_result_on_an_error(comfy, demo):
    comfy.load(demo("flux_sequence_parallel", 2))
    comfy.set("EmptySD3LatentImage", "batch_size", 1)
    comfy.set(LOADER, "devices", "cpu,cpu,")
    comfy.page.evaluate("app.queuePrompt(0)")
    expect(comfy.panel(LOADER)).to_contain_text("Starting the workers")
    expect(comfy.panel(LOADER)).to_contain_text("communicating", timeout=120_000)
    expect(comfy.panel(LOADER)).to_contain_text("2 workers (cpu, cpu) share each step")
    expect(comfy.panel(LOADER)).to_contain_text("Ring 2: 2 devices each take some of the tokens")
    expect(comfy.panel(LOADER)).to_contain_text("It pays on larger pictures and longer videos.")
    comfy.set(LOADER, "devices", "nonsense")
    comfy.queue()
    expect(comfy.panel(LOADER)).to_contain_text("ended with an error in Sequence-Parallel Loader")
    expect(comfy.panel(LOADER)).not_to_contain_text("communicating")
    comfy.page.keyboard.press("Escape")
