"""What the page says when a node cannot do its work, and that it loses nothing of the user's."""

import pytest
from playwright.sync_api import expect

from support.graphs import ui_node, with_old_node
from support.page import SETTINGS, ComfyPage, runs_of

AUTO, TEACACHE, LEARN = "SlipstreamAutoCache", "SlipstreamTeaCache", "SlipstreamLearnProfile"
REPORT, LOADER = "SlipstreamTimingReport", "SlipstreamSequenceParallelLoader"
pytestmark = pytest.mark.classic_is_enough


def test_a_tab_with_missing_nodes_does_not_overwrite_another(browser, server, demo):
    missing = demo("flux_auto_cache")
    for node in missing["nodes"][:13]:
        node["type"] = f"Missing{node['id']}"
    with browser.new_context() as context:
        comfy = ComfyPage(context.new_page(), server, False, None)
        try:
            comfy.page.evaluate("app.extensionManager.setting.set('Comfy.Workflow.Persist', true)")
            tabs = []
            for workflow in (missing, demo("flux_teacache")):
                comfy.load(workflow)
                tabs.append(comfy.tab())
                comfy.page.wait_for_timeout(1000)
            # No request of ours ever ends, so a hook that waited for one would never end either.
            comfy.page.route("**/slipstream/replacement", lambda route: None)
            comfy.set("KSampler", "steps", 17)
            comfy.page.evaluate("window.dispatchEvent(new MouseEvent('mouseup'))")
            comfy.switch_to(tabs[0])
            comfy.page.wait_for_timeout(1500)
            comfy.page.unroute_all(behavior="ignoreErrors")
            comfy.reload()
            comfy.switch_to(tabs[1])
            assert ui_node(comfy.saved(), "KSampler")["widgets_values"][2] == 17
        finally:
            server.client.request("POST", "/settings", json=SETTINGS)


def with_linked_start(workflow):
    node, key = ui_node(workflow, "TeaCache"), 99
    widget = {"name": "start_percent"}
    node["inputs"].append(widget | {"type": "FLOAT", "widget": widget, "link": key})
    outputs = [{"name": "FLOAT", "type": "FLOAT", "links": [key]}]
    source = {"id": key, "type": "PrimitiveFloat", "widgets_values": [0.3], "outputs": outputs}
    workflow["nodes"].append(workflow["nodes"][-1] | source | {"pos": [0, -300]})
    workflow["links"].append([key, key, 0, node["id"], 1, "FLOAT"])
    return workflow | {"last_node_id": key, "last_link_id": key}


@pytest.mark.parametrize("is_bypassed", [False, True])
def test_a_replacement_keeps_links_and_title_and_is_one_undo(comfy, demo, is_bypassed):
    workflow = with_old_node(demo("flux_teacache"), "TeaCache", ["flux", 0.6, 0, 0.9, "cuda"])
    ui_node(workflow, "TeaCache").update(title="Mine", mode=4 * is_bypassed)
    comfy.load(with_linked_start(workflow))
    if is_bypassed:
        expect(comfy.page.get_by_text("Right-click it for").last).to_be_visible()
        comfy.choose("TeaCache", "Replace with Apply TeaCache")
    else:
        comfy.replace_node()
    node = ui_node(comfy.saved(), TEACACHE)
    assert (node["title"], node["mode"]) == ("Mine", 4 * is_bypassed)
    assert len(comfy.saved()["links"]) == len(workflow["links"])
    comfy.undo()
    assert ui_node(comfy.saved(), "TeaCache")["widgets_values"][1] == 0.6
    comfy.page.evaluate("app.extensionManager.command.execute('Comfy.Redo')")
    comfy.page.evaluate(f"app.graph.findNodesByType('{TEACACHE}')[0].mode = 0")
    (run,) = runs_of(comfy.queue())
    assert run["cache"]["settings"].items() >= {"start_percent": 0.3, "rel_l1_thresh": 0.6}.items()


def test_a_replacement_lists_what_it_could_not_keep(comfy, demo):
    workflow = with_old_node(demo("flux_teacache"), "MagCache", ["flux", 0.1, 0.2, 2, 3, 18])
    comfy.load(workflow)
    comfy.replace_node()
    comfy.load(comfy.saved())
    comfy.look_at(TEACACHE)
    expect(comfy.panel(TEACACHE)).to_contain_text("magcache_thresh 0.1, start_step 3, end_step 18")
    expect(comfy.panel(TEACACHE).get_by_text("Not kept")).to_be_in_viewport(ratio=0.99)


def test_a_cache_that_no_sampler_uses_says_why(comfy, demo):
    comfy.load(demo("flux_auto_cache"))
    connect = """(kind) => { const find = (type) => app.graph.findNodesByType(type)[0];
        find(kind).connect(0, find("SlipstreamStepTiming"), 0) }"""
    comfy.page.evaluate(connect, "UNETLoader")
    comfy.queue()
    expect(comfy.panel(AUTO)).to_contain_text("its MODEL reaches no sampler")
    comfy.page.evaluate(
        """([first, second]) => { const node = LiteGraph.createNode(second);
            app.graph.add(node);
            app.graph.findNodesByType(first)[0].connect(0, node, 0) }""",
        [AUTO, TEACACHE],
    )
    comfy.page.evaluate(connect, TEACACHE)
    comfy.queue()
    expect(comfy.panel(AUTO)).to_contain_text("a later node took its place")


def test_an_error_shows_on_the_node_that_raised_it(comfy, demo):
    comfy.load(demo("flux_sequence_parallel", 2))
    comfy.set(LOADER, "devices", "0,1")
    comfy.queue()
    expect(comfy.panel(LOADER)).to_contain_text("devices holds '0', which is not a device")
    comfy.page.keyboard.press("Escape")


def test_a_missing_profile_shows_before_the_run_ends(comfy, demo, server):
    workflow = demo("flux_auto_cache", 500)
    ui_node(workflow, AUTO)["widgets_values"] = [1.1, "absent"]
    comfy.load(workflow)
    comfy.page.evaluate("app.queuePrompt(0)")
    try:
        expect(comfy.panel(AUTO)).to_contain_text("there is no absent.json")
        expect(comfy.panel(AUTO)).to_contain_text("steps done")
    finally:
        server.client.request("POST", "/interrupt", json={})
    comfy.wait_until_idle()


def test_the_wipe_outlives_the_temp_folder_or_says_that_it_is_gone(comfy, demo, server):
    kind = "SlipstreamMeasureFidelity"
    comfy.load(demo("flux_measure_fidelity", 12))
    comfy.look_at(kind)
    comfy.queue()
    picture = comfy.panel(kind).locator("img").last
    expect(picture).to_have_js_property("naturalWidth", 192)
    for file in (server.folder / "temp").rglob("slipstream_*"):  # A restart empties the folder.
        file.unlink()
    comfy.set("KSampler", "seed", 5)
    expect(comfy.panel(kind)).to_contain_text("From other settings")
    expect(picture).to_have_js_property("naturalWidth", 192)
    with comfy.page.route("**/view?filename=slipstream_*", lambda route: route.fulfill(status=404)):
        comfy.queue()
        expect(comfy.panel(kind)).to_contain_text("The two pictures are gone")
    comfy.errors[:] = [error for error in comfy.errors if "404" not in error]


def test_a_deleted_profile_is_learned_again_from_the_same_seed(comfy, demo, server):
    workflow = demo("flux_profile_learn", 8)
    ui_node(workflow, LEARN)["widgets_values"] = ["deleted"]
    comfy.load(workflow)
    for _ in range(2):
        comfy.queue()
        expect(comfy.panel(LEARN)).to_contain_text("learned from 2 pictures")
        (server.folder / "models" / "slipstream" / "deleted.json").unlink()


def test_results_never_resize_a_node(comfy, demo):
    comfy.load(demo("flux_measure_fidelity", 12))
    ours = [str(n["id"]) for n in comfy.saved()["nodes"] if n["type"].startswith("Slipstream")]
    comfy.wait_until_drawn()
    before = comfy.boxes()[0]
    comfy.queue()
    comfy.set(AUTO, "speedup", 2.5)
    expect(comfy.panel(REPORT)).to_contain_text("From other settings")
    assert [comfy.boxes()[0][key] for key in ours] == [before[key] for key in ours]


@pytest.mark.parametrize(
    ("word", "first"), [("faster", "Speed Up"), ("speed up", "Speed Up"), ("timing", "Per-Step")]
)
def test_what_a_search_finds_first(comfy, word, first):
    comfy.page.evaluate("app.extensionManager.command.execute('Workspace.SearchBox.Toggle')")
    search = comfy.page.get_by_placeholder("Add a node")
    search.fill(word)
    try:
        expect(comfy.page.get_by_role("option").first).to_contain_text(first)
    finally:
        search.press("Escape")
    expect(search).to_have_count(0)
