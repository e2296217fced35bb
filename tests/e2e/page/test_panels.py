"""Our nodes in the real front end, in headless Chromium, with Nodes 2.0 off and on."""

import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from slipstream.harness.workflow import read_workflow, to_prompt
from slipstream.nodes.server.templates import FILES
from support.graphs import WORKFLOWS, ui_node, with_old_node
from support.page import runs_of

REPORT, TIMING, TEACACHE = "SlipstreamTimingReport", "SlipstreamStepTiming", "SlipstreamTeaCache"
WITHOUT_A_DEMO_MODEL = ("h3_sequence_parallel", "ltx2_sequence_parallel")


def assert_bars_agree(chart, run):
    """Measures the bars as drawn."""
    expect(chart.locator("[data-state]")).to_have_count(len(run["steps"]))
    expect(chart).to_be_visible()
    bars = None
    while not bars:  # The end of a queue draws the chart anew, perhaps after it was found here.
        bars = chart.evaluate(
            """(chart) => chart.isConnected && [...chart.querySelectorAll("[data-state]")].map(
                (step) => [step.dataset.state,
                step.querySelector(".slipstream-bar").getBoundingClientRect().height,
                Math.round(step.querySelector(".slipstream-mark").getBoundingClientRect().top)])"""
        )
    states, heights, lanes = zip(*bars, strict=True)
    assert list(states) == [step["state"] for step in run["steps"]]
    times = run["denoise_step_ms"][1:]  # the first bar may be cut off
    assert max(heights) > 20
    assert heights[1:] == pytest.approx(
        [ms * max(heights[1:]) / max(times) for ms in times], abs=2.5
    )
    assert len(set(zip(states, lanes, strict=True))) == len(set(states)) == len(set(lanes))


@pytest.mark.classic_is_enough
def test_nodes_are_found_by_search_and_have_help(comfy, server):
    ours = {
        k: node
        for k, node in server.client.object_info.items()
        if node["name"] == k and node["category"] == "slipstream"
    }
    assert len(ours) >= 4
    for kind, node in ours.items():
        comfy.page.evaluate("app.extensionManager.command.execute('Comfy.NewBlankWorkflow')")
        comfy.page.wait_for_timeout(500)
        comfy.page.evaluate("app.extensionManager.command.execute('Workspace.SearchBox.Toggle')")
        search = comfy.page.get_by_placeholder("Add a node")
        search.fill(node["display_name"])
        expect(comfy.page.get_by_role("option").first).to_contain_text(node["display_name"])
        comfy.page.get_by_role("option").filter(has_text=node["display_name"]).first.click()
        expect(search).to_have_count(0)
        comfy.page.mouse.move(690, 390)
        comfy.wait_until_drawn()  # Until then, its panel may be under the pointer.
        comfy.page.mouse.click(700, 400)  # puts down the node that follows the pointer
        assert [added["type"] for added in comfy.saved()["nodes"]] == [kind]
        page = server.client.request("GET", f"/extensions/slipstream/docs/{kind}.md")
        assert page.text.startswith(f"# {node['display_name']}\n")


# Newer front ends first offer to download the template's models.
HAS_OPENED = """(name) => { [...document.querySelectorAll("button")]
    .find((button) => button.innerText === "Just open")?.click();
    return app.extensionManager.workflow.activeWorkflow.filename.startsWith(name) }"""


@pytest.mark.classic_is_enough
def test_every_template_opens_from_the_browser(comfy, server, thorough):
    assert sorted(FILES.values()) == sorted(path.stem for path in WORKFLOWS.glob("*.json"))
    dialog = comfy.page.get_by_role("dialog")

    def browse():
        comfy.page.evaluate("app.extensionManager.command.execute('Comfy.BrowseTemplates')")
        dialog.get_by_text("slipstream", exact=True).first.click()
        cards = dialog.locator("[data-testid^=template-workflow-]")
        expect(cards.first).to_contain_text("FLUX with Speed Up")

    browse()
    for title in FILES:
        card = dialog.get_by_test_id(f"template-workflow-{title}")
        card.evaluate("(card) => card.scrollIntoView()")
        expect(card.locator("img").first).not_to_have_js_property("naturalWidth", 0)
    comfy.screenshot("templates")
    for index, (title, name) in enumerate(FILES.items()):
        path = WORKFLOWS / f"{name}.json"
        if index == 0 or thorough:
            if index:
                browse()
            dialog.get_by_test_id(f"template-workflow-{title}").click()
            comfy.page.wait_for_function(HAS_OPENED, arg=title)
            expect(dialog).to_have_count(0)
        else:  # The dialog takes seconds to open, so this fetches what its card would.
            comfy.load(server.client.get(f"/api/workflow_templates/slipstream/{title}.json"))
        # The page and comfy-cli must read the same values from the file.
        expected = to_prompt(read_workflow(path), server.client.object_info)
        found = comfy.prompt()
        for field in ("class_type", "inputs"):
            assert {k: n.get(field) for k, n in found.items()} == {
                k: n[field] for k, n in expected.items()
            }
        expect(comfy.panel(REPORT)).to_be_visible()
        assert not comfy.overlaps(), name
        if "sequence_parallel" in name:
            (text,) = ui_node(comfy.saved(), "MarkdownNote")["widgets_values"]
            is_lossy = any("Cache" in node["class_type"] for node in found.values())
            assert ("Nothing here is lossy" in text) != is_lossy == ("bypass it" in text)
        comfy.screenshot(f"template-{path.stem}")


def test_the_chart_fills_in_and_agrees_with_the_report(comfy, demo):
    def step_by_step():
        """A step is known to have ended only when the next one calls back."""
        (folder := comfy.server.folder / "output").mkdir(exist_ok=True)
        for calls in range(2, 8):
            (folder / "calls").write_text("." * calls)
            if calls < 7:
                expect(comfy.panel(REPORT).locator("[data-state]")).to_have_count(calls - 1)

    comfy.load(demo("flux_cache_dit", 28))
    comfy.insert("WaitInEachCall", "KSampler")
    comfy.look_at(REPORT)
    (run,) = runs_of(comfy.queue(step_by_step))
    assert_bars_agree(comfy.panel(REPORT), run)
    expect(comfy.panel(REPORT)).to_contain_text(f"estimated{run['estimated_speedup']:.2f}")
    step = next(step for step in run["steps"] if step["state"] == "reused")
    comfy.panel(REPORT).locator(f"[data-index='{step['index']}']").hover()
    expect(comfy.panel(REPORT)).to_contain_text(
        f"distance {step['calls'][0]['distance']:.3g} < threshold 0.6"
    )
    comfy.screenshot("chart")
    comfy.look_at(TIMING, 0.9)
    assert_bars_agree(comfy.panel(TIMING), run)
    comfy.screenshot("nodes")

    bar = comfy.panel(REPORT).get_by_text("The whole queue")
    title = bar.text_content()
    comfy.queue()
    expect(comfy.panel(TIMING)).to_contain_text("From an earlier queue")
    expect(bar).to_have_text(title)  # It stays with the chart of its own queue.


@pytest.mark.parametrize(("steps", "theme"), [(4, "dark"), (200, "light")])
@pytest.mark.classic_is_enough
def test_few_and_many_steps_in_both_themes(comfy, demo, steps, theme):
    set_theme = "(name) => app.extensionManager.setting.set('Comfy.ColorPalette', name)"
    comfy.page.evaluate(set_theme, theme)
    workflow = demo("flux_teacache", steps)
    ui_node(workflow, "EmptySD3LatentImage")["widgets_values"][-1] = 2
    comfy.load(workflow)
    comfy.look_at(REPORT)
    assert_bars_agree(comfy.panel(REPORT), runs_of(comfy.queue())[0])
    assert comfy.panel(REPORT).evaluate(
        "(p) => p.scrollWidth <= p.clientWidth && p.scrollHeight <= p.clientHeight"
    )
    red = comfy.panel(REPORT).evaluate(
        "(panel) => parseInt(getComputedStyle(panel).color.slice(4))"
    )
    assert (red > 128) == (theme == "dark")
    comfy.screenshot(f"{steps}-steps-{theme}")
    comfy.page.evaluate(set_theme, "dark")


@pytest.mark.classic_is_enough
def test_two_samplers_give_a_measured_speedup_and_titles_stay_text(comfy, demo):
    workflow, title = demo("flux_cached_vs_uncached", 20), "<img src=x onerror=alert(1)> 猫"
    ui_node(workflow, "KSampler")["title"] = title
    comfy.load(workflow)
    comfy.look_at(REPORT)
    runs = runs_of(comfy.queue())
    assert len(runs) == 2
    comfy.look_at(REPORT)
    for index, run in enumerate(runs):
        assert_bars_agree(comfy.panel(REPORT).locator(".slipstream-run").nth(index), run)
    expect(comfy.panel(REPORT)).to_contain_text("Speed-up, measured")
    expect(comfy.panel(REPORT)).to_contain_text("end to end (measured)")
    expect(comfy.panel(REPORT)).to_contain_text(title)
    expect(comfy.panel(REPORT).locator("img")).to_have_count(0)
    comfy.screenshot("two-samplers")


def test_inside_a_subgraph(comfy, demo):
    comfy.load(demo("flux_teacache"))
    comfy.page.evaluate(
        """() => { const ours = app.graph.nodes
                .filter((node) => /^Slipstream|^KSampler/.test(node.type));
            window.subgraph = app.graph.convertToSubgraph(new Set(ours)).subgraph }"""
    )
    (run,) = runs_of(comfy.queue())
    assert ":" in run["sampler_node"]

    comfy.page.evaluate(
        "app.canvas.openSubgraph(subgraph, app.graph.nodes.find((node) => node.subgraph))"
    )
    comfy.page.wait_for_timeout(500)
    comfy.look_at(TIMING, 0.9)
    assert_bars_agree(comfy.panel(TIMING), run)
    expect(comfy.panel(TEACACHE)).to_contain_text(run["cache"]["message"])
    comfy.screenshot("subgraph")


@pytest.mark.classic_is_enough
def test_the_encode_cache_shows_its_hits(comfy, demo):
    workflow = demo("qwen_edit_encode_cache", 2)
    for index, node in enumerate(n for n in workflow["nodes"] if n["type"] == "DemoLoadImage"):
        node["widgets_values"] = [f"{workflow['id']} {index}"]
    comfy.load(workflow)
    comfy.queue()
    for kind in ("SlipstreamEncodeCache", REPORT):
        comfy.look_at(kind)
        expect(comfy.panel(kind)).to_contain_text("Encode Cache (vae): 3 reused, 3 encoded")
        comfy.screenshot(f"encode-{kind}")


@pytest.mark.classic_is_enough
def test_a_cache_node_alone_says_that_nothing_was_skipped(comfy, demo):
    workflow = demo("flux_cache_dit", 3)
    for kind in (TIMING, REPORT):
        ui_node(workflow, kind)["mode"] = 4  # bypassed
    comfy.load(workflow)
    comfy.look_at("SlipstreamCacheDiT")
    comfy.queue()
    warning = comfy.panel("SlipstreamCacheDiT").locator(".slipstream-warning")
    expect(warning).to_be_visible()
    expect(warning).to_contain_text("nothing was skipped, because all 3 steps are warm-up")
    comfy.screenshot("nothing-skipped")


@pytest.mark.parametrize("word", ["speed", "fast", "accelerate", "benchmark", "gpu", "wavespeed"])
@pytest.mark.classic_is_enough
def test_everyday_words_find_our_nodes(comfy, word):
    comfy.page.evaluate("app.extensionManager.command.execute('Workspace.SearchBox.Toggle')")
    search = comfy.page.get_by_placeholder("Add a node")
    search.fill(word)
    try:
        expect(comfy.page.get_by_role("option").filter(has_text="slipstream").first).to_be_visible()
    finally:
        search.press("Escape")
    expect(search).to_have_count(0)


@pytest.mark.classic_is_enough
def test_a_click_and_the_wheel_over_a_chart_with_the_properties_panel_open(comfy, demo):
    comfy.load(demo("flux_teacache"))
    comfy.queue()
    toggle = comfy.page.get_by_role("button", name="Toggle properties panel")
    properties = comfy.page.get_by_test_id("properties-panel")
    toggle.first.click()
    try:
        comfy.look_at(REPORT)
        chart = comfy.panel(REPORT)
        width = chart.bounding_box()["width"]
        chart.click()
        if comfy.vue_nodes:  # where a click on a widget selects nothing
            comfy.page.locator(".lg-node-header").filter(has_text="Timing Report").click()
        expect(properties).to_contain_text("filename_prefix")
        expect(properties).not_to_contain_text("slipstream_result")
        comfy.page.wait_for_timeout(500)
        assert chart.bounding_box()["width"] == pytest.approx(width, abs=2)
        chart.hover()
        comfy.page.mouse.wheel(0, 200)
        comfy.page.wait_for_function("app.canvas.ds.scale < 0.99", timeout=5000)
    finally:
        toggle.first.click()


def test_measure_fidelity_wipes_between_the_two_pictures(comfy, demo):
    kind = "SlipstreamMeasureFidelity"
    workflow = demo("flux_measure_fidelity", 28)
    ui_node(workflow, "EmptySD3LatentImage")["widgets_values"][2] = 1
    comfy.load(workflow)
    comfy.look_at(kind)
    (run,) = runs_of(comfy.queue())
    panel = comfy.panel(kind)
    expect(panel).to_contain_text(f"PSNR {run['fidelity']['psnr']:.1f} dB")
    expect(panel.locator("img").last).to_have_js_property("naturalWidth", 192)
    comfy.screenshot("fidelity")
    frame, views = panel.get_by_role("slider"), []
    for share in (0.01, 0.99):
        box = frame.bounding_box()
        assert box["width"] == pytest.approx(box["height"], abs=2) and box["width"] > 250
        comfy.page.mouse.move(box["x"] + share * box["width"], box["y"] + 50)
        expect(frame).to_have_attribute("aria-valuenow", str(round(100 * share)))
        inner = {"x": box["x"] + 20, "y": box["y"] + 40, "width": 200, "height": 200}
        views.append(np.asarray(Image.open(io.BytesIO(comfy.page.screenshot(clip=inner))), float))
    assert 0 < np.abs(views[0] - views[1]).mean() < 10  # in register, and not the same


@pytest.mark.thorough
@pytest.mark.parametrize("name", [n for n in FILES.values() if n not in WITHOUT_A_DEMO_MODEL])
def test_each_template_shows_its_results_at_the_zoom_that_it_opens_with(comfy, demo, name):
    workflow = demo(name, 14)
    comfy.page.evaluate(
        "(w) => app.loadGraphData(w, true, true, 'template', {openSource: 'template'})", workflow
    )
    comfy.page.wait_for_timeout(600)
    comfy.screenshot(f"opened-{name}")
    runs_of(comfy.queue())
    expect(comfy.panel(REPORT).locator("[data-state]").first).to_be_in_viewport()
    comfy.screenshot(f"ran-{name}")
    hidden = "(all) => all.map((p) => [p.scrollHeight - p.clientHeight, p.innerText.slice(0, 60)])"
    assert not [
        p for p in comfy.page.locator(".slipstream-widget").evaluate_all(hidden) if p[0] > 1
    ]


@pytest.mark.classic_is_enough
def test_learning_draws_the_fidelity_to_expect(comfy, demo):
    learn, name = "SlipstreamLearnProfile", f"page {comfy.vue_nodes}"
    workflow = demo("flux_profile_learn", 12)
    ui_node(workflow, learn)["widgets_values"] = [name]
    ui_node(workflow, "EmptySD3LatentImage")["widgets_values"][2] = 2
    ui_node(workflow, "KSampler")["widgets_values"][1] = "increment"
    comfy.load(workflow)
    comfy.look_at(learn)
    comfy.queue()
    expect(comfy.panel(learn)).to_contain_text("learned from 2 pictures")
    (run,) = runs_of(comfy.queue())
    points = run["learning"]["expected"]
    expect(comfy.panel(learn).locator("circle")).to_have_count(len(points))
    dots = comfy.panel(learn).evaluate(  # The page may draw the curve anew between two calls.
        """(panel) => [...panel.querySelectorAll("circle")]
            .map((dot) => dot.getBoundingClientRect().toJSON())"""
    )
    assert len(dots) > 1
    assert [dot["x"] for dot in dots] == sorted(dot["x"] for dot in dots)
    assert (dots[0]["y"] < dots[-1]["y"]) == (
        points[0]["tenth_percentile"] > points[-1]["tenth_percentile"]
    )
    expect(comfy.panel(learn).locator("svg")).to_contain_text(f"{points[-1]['speedup']:g}")
    for point in points:  # What is shown can be typed, and the sentence agrees with the curve.
        assert int(12 / point["speedup"]) == point["evaluations"]
        decibels = f"{int(point['tenth_percentile'])} dB"
        expect(comfy.panel(learn)).to_contain_text(f"{decibels} at {point['speedup']:g}x")
        expect(comfy.panel(learn).locator("svg")).to_contain_text(decibels)
    comfy.screenshot("learning")
    comfy.page.evaluate(f"app.graph.findNodesByType('{learn}')[0].mode = 4")
    expect(comfy.panel(learn)).to_contain_text("turned off")
    expect(comfy.panel(learn).locator(".slipstream-stale")).to_have_count(0)


@pytest.mark.classic_is_enough
def test_save_and_reload_keep_the_settings_and_no_results(comfy, demo):
    workflow = demo("flux_cache_dit")
    comfy.load(workflow)
    comfy.queue()
    before, saved = comfy.prompt(), comfy.saved()
    for kind in ("SlipstreamCacheDiT", TIMING, REPORT):
        assert ui_node(saved, kind)["widgets_values"] == ui_node(workflow, kind)["widgets_values"]
    comfy.page.evaluate(  # into the same tab, as undo and switching tabs do
        "(w) => app.loadGraphData(w, true, true, app.extensionManager.workflow.activeWorkflow)",
        saved,
    )
    comfy.look_at(REPORT)
    expect(comfy.panel(REPORT).locator("[data-state]")).to_have_count(10)
    comfy.reload()
    comfy.load(saved)
    comfy.look_at(REPORT)
    assert comfy.prompt() == before
    expect(comfy.panel(REPORT)).to_contain_text("Queue the workflow")


@pytest.mark.parametrize(
    ("kind", "widgets", "expected"),
    [
        (
            "TeaCache",
            ["flux", 0.6, 0.1, 0.9, "cuda"],
            {
                "model_type": "flux",
                "rel_l1_thresh": 0.6,
                "start_percent": 0.1,
                "end_percent": 0.9,
                "max_consecutive_skips": -1,
            },
        ),
        ("TeaCache", ["flux", 0.6, 3, 1], {"start_percent": 0, "max_consecutive_skips": 3}),
        ("TeaCacheForImgGen", [True, "flux", 0.6, 25], {"rel_l1_thresh": 0.6}),
        ("MagCache", ["flux", 0.1, 0.2, 2, 0, -1], {"model_type": "auto", "start_percent": 0.2}),
        ("TeaCache", ["flux", 0.6, 1], {"start_percent": 0, "max_consecutive_skips": 1}),
        (
            "ApplyFBCacheOnModel",
            ["diffusion_model", 0.5, 0.1, 0.9, 2],
            {
                "Fn": 1,
                "warmup": 0,
                "rdt": 0.5,
                "start_percent": 0.1,
                "max_continuous_cached_steps": 2,
            },
        ),
    ],
)
@pytest.mark.classic_is_enough
def test_replacing_an_old_node(comfy, demo, kind, widgets, expected):
    comfy.load(with_old_node(demo("flux_teacache", 20), kind, widgets))
    assert ui_node(comfy.saved(), kind)["widgets_values"] == widgets
    comfy.replace_node()
    (run,) = runs_of(comfy.queue())
    assert run["cache"]["settings"].items() >= expected.items()
    assert run["calls_reused"] > 0
    cache = "SlipstreamCacheDiT" if kind == "ApplyFBCacheOnModel" else TEACACHE
    comfy.look_at(cache)
    expect(comfy.panel(cache)).to_contain_text("reused")
    assert ("nearest match" in comfy.panel(cache).inner_text()) == (kind == "MagCache")
    comfy.screenshot("replaced")
