"""The command that speeds up a workflow, on ComfyUI's official templates. CI takes a sample."""

import pytest
from playwright.sync_api import expect

from slipstream.harness.graphs.conversion import converted
from slipstream.harness.graphs.edits import bypassed, feeding
from slipstream.harness.graphs.speeding_up import sped_up
from slipstream.harness.workflow import to_prompt
from slipstream.runtime.reporting.stages import stage_of
from support.graphs import node_id, ui_node
from support.page import runs_of
from support.templates import comparable, loadable_templates, usage_by_name

SPEED_UP, REPORT = "SlipstreamSpeedUp", "SlipstreamTimingReport"
SAMPLE = (
    "image_z_image_turbo",
    "video_ltx2_3_t2v",  # It has two guiders, and a VAE for the sound too.
    "sdxl_simple_example",  # It is flat, with two models.
    "flux1_dev_uso_reference_image_gen",  # It has nested subgraphs, and a bypassed EasyCache.
    "audio_stable_audio_3_medium",
    "utility_seedvr2_3b_int8_upscale_video",  # Its report needs a new output, from a switch.
)
pytestmark = pytest.mark.classic_is_enough


def samplers_in(prompt, info):
    running = feeding(
        prompt, (k for k, n in prompt.items() if info[n["class_type"]]["output_node"])
    )
    return [key for key in running if stage_of(info[prompt[key]["class_type"]]) == "denoising"]


def model_user(prompt, sampler):
    return prompt[sampler]["inputs"].get("guider", [sampler])[0]


def without_ours(prompt):
    kept = bypassed(prompt, {SPEED_UP}).items()
    return {key: node for key, node in kept if node["class_type"] != REPORT}


def queued(comfy):
    """Under Nodes 2.0, Painter uploads its mask under a new name whenever a workflow loads."""
    prompt = comfy.prompt()
    for node in prompt.values():
        node["inputs"].pop("video-preview", None)  # Newer front ends add it when it has loaded.
        if node["class_type"] == "Painter":
            del node["inputs"]["mask"]
    return prompt


def check_template(comfy, workflow, info):
    """Returns whether every sampler was reached, or None where there is none."""
    comfy.load(workflow)
    before, overlaps = queued(comfy), comfy.overlaps()
    if not (samplers := samplers_in(before, info)):
        return None
    told = comfy.speed_up()
    after, reached = queued(comfy), []
    assert without_ours(after) == before
    assert comfy.overlaps() <= overlaps
    for sampler in samplers:
        user = model_user(after, sampler)
        node = after[after[user]["inputs"]["model"][0]]
        reached.append(node["class_type"] == SPEED_UP)
        assert f"#{user}" in told
        if reached[-1]:
            assert node["inputs"]["fidelity"] == 25
            decoders = [
                other
                for key, other in after.items()
                if "Decode" in other["class_type"] and sampler in feeding(after, [key])
            ]
            pictures = [d for d in decoders if "IMAGE" in info[d["class_type"]]["output"]]
            assert node["inputs"]["vae"] in [d["inputs"].get("vae") for d in pictures or decoders]
        if reached[-1] and ":" in sampler:
            reports = [k for k, n in after.items() if n["class_type"] == REPORT and ":" not in k]
            assert sampler in feeding(after, reports)
    assert comfy.speed_up().startswith("Nothing was changed") and queued(comfy) == after
    page_s = comparable(after, info)
    comfy.page.evaluate("window.dispatchEvent(new MouseEvent('mouseup'))")  # This records changes.
    comfy.undo()
    assert queued(comfy) == before
    if any(reached):  # Saving and loading keeps all of it.
        comfy.page.evaluate("app.extensionManager.command.execute('Comfy.Redo')")
        assert queued(comfy) == after and comfy.overlaps() <= overlaps
        for given in (workflow, converted(workflow, info)):  # The flag does the same.
            flag_s = sped_up(given, info)
            assert comparable(to_prompt(flag_s, info), info) == page_s
        comfy.load(sped_up(workflow, info))
        assert comparable(queued(comfy), info) == page_s
    return all(reached)


@pytest.mark.parametrize("names", [SAMPLE, pytest.param(None, marks=pytest.mark.thorough)])
def test_official_templates(comfy, server, names):
    info, usage = server.client.object_info, usage_by_name()
    templates, results, failures = loadable_templates(info), {}, {}
    for name in names or templates:
        try:
            results[name] = check_template(comfy, templates[name], info)
        except Exception as error:
            results[name], failures[name] = False, error
        comfy.close_tab()
    comfy.errors[:] = [error for error in comfy.errors if "slipstream" in error.lower()]
    sampling = [name for name in results if results[name] is not None]
    missed = [name for name in sampling if not results[name]]
    share = 1 - sum(usage.get(n, 0) for n in missed) / sum(usage.get(n, 0) for n in sampling)
    print(f"Reached {len(sampling) - len(missed)} of {len(sampling)}, {share:.1%} of use: {missed}")
    assert not failures
    assert share >= 0.95 if names is None else not missed


def test_it_offers_to_replace_a_cache(comfy, demo):
    comfy.load(demo("flux_teacache"))
    before = comfy.prompt()
    for answer in ("Cancel", "Confirm"):
        comfy.page.evaluate(
            """() => { app.canvas.getCanvasMenuOptions()
                .find((item) => item?.content === "Speed up this workflow").callback() }"""
        )
        expect(comfy.page.get_by_role("dialog")).to_contain_text("Apply TeaCache #4")
        comfy.page.get_by_role("dialog").get_by_role("button", name=answer).click()
        expect(comfy.page.get_by_role("dialog")).to_have_count(0)
        assert (comfy.prompt() == before) == (answer == "Cancel")
    assert runs_of(comfy.queue())[0]["cache"]["name"] == "Speed Up"
    assert ui_node(comfy.saved(), "SlipstreamTeaCache")["mode"] == 4


def test_it_turns_on_a_bypassed_speed_up_and_serves_dpm_fast(comfy, demo):
    workflow = demo("flux_speed_up")
    ui_node(workflow, "KSampler")["widgets_values"][4] = "dpm_fast"
    comfy.load(workflow)
    before = comfy.prompt()
    comfy.page.evaluate(f"app.graph.findNodesByType('{SPEED_UP}')[0].mode = 4")
    comfy.speed_up()
    assert comfy.prompt() == before


def test_a_selected_sampler_has_it_and_a_vae_is_led_into_a_subgraph(comfy, demo):
    workflow = demo("flux_auto_cache")
    ui_node(workflow, "SlipstreamAutoCache")["mode"] = 4
    comfy.load(workflow)
    comfy.page.evaluate(
        """() => { for (const kind of ["KSampler", "DemoVAELoader"])
            app.graph.convertToSubgraph(new Set(app.graph.findNodesByType(kind)));
            const holder = app.graph.nodes.find((n) => n.subgraph?.nodes[0].type === "KSampler");
            app.canvas.ds.scale = 1;
            app.canvas.centerOnNode(holder);
            app.canvas.selectItems([holder]) }"""
    )
    comfy.page.get_by_role("button", name="Speed up this workflow").click()
    expect(comfy.page.get_by_text("Speed Up was added").last).to_be_visible()
    prompt = comfy.prompt()
    assert prompt[node_id(prompt, SPEED_UP)]["inputs"]["vae"] == [
        node_id(prompt, "DemoVAELoader"),
        0,
    ]
    assert [node["class_type"] for node in prompt.values()].count(REPORT) == 1
    assert runs_of(comfy.queue())[0]["cache"]["state"] != "off"


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("KSampler", "#10 is bypassed"), ("VAEDecode", "#10 makes a latent that no VAE decodes")],
)
def test_it_says_why_it_leaves_a_sampler(comfy, demo, kind, reason):
    workflow = demo("flux_auto_cache")
    ui_node(workflow, kind)["mode"] = 4
    comfy.load(workflow)
    assert f"Nothing was changed: KSampler {reason}" in comfy.speed_up()


TWO_BRANCHES = """() => {
    const find = (type) => app.graph.findNodesByType(type)[0], add = (type) => {
        const node = LiteGraph.createNode(type);
        app.graph.add(node);
        return node;
    };
    const first = app.graph.convertToSubgraph(new Set([find("KSampler")])).node;
    const [second, choice] = [add(first.type), add("ComfySwitchNode")];
    first.inputs.forEach((input, slot) => {
        const link = app.graph.getLink(input.link);
        if (link) app.graph.getNodeById(link.origin_id).connect(link.origin_slot, second, slot);
    });
    first.connect(0, choice, "on_false");
    second.connect(0, choice, "on_true");
    choice.connect(0, find("VAEDecode"), 0);
    app.graph.remove(find("SlipstreamTimingReport"));
    app.graph.remove(find("SlipstreamAutoCache"));
    const reroute = add("Reroute");
    find("UNETLoader").connect(0, reroute, 0);
    reroute.connect(0, find("SlipstreamStepTiming"), 0);
    reroute.mode = 4;
    window.branches = [first, second];
}"""


@pytest.mark.parametrize("is_one_off", [False, True])
def test_every_instance_gets_its_vae_and_only_the_chosen_branch_runs(comfy, demo, is_one_off):
    comfy.load(demo("flux_auto_cache"))
    comfy.page.evaluate(TWO_BRANCHES)
    if is_one_off:
        comfy.page.evaluate("branches[1].mode = 2")
        assert "Run this again when it is on" in comfy.speed_up()
        comfy.page.evaluate("branches[1].mode = 0")
        comfy.speed_up()
    else:
        comfy.choose(comfy.page.evaluate("branches[0].type"), "Speed up only this node")
    ours = [node for node in comfy.prompt().values() if node["class_type"] == SPEED_UP]
    assert ["vae" in node["inputs"] for node in ours] == [True, True]
    entry = comfy.queue()
    assert len(entry["prompt"][3]["slipstream_speed_up"]) == len(runs_of(entry)) == 1


def test_a_vae_that_the_sampler_hands_on_is_taken_from_before_it(comfy, demo):
    workflow = demo("flux_auto_cache")
    ui_node(workflow, "SlipstreamAutoCache")["mode"] = 4
    comfy.load(workflow)
    comfy.page.evaluate(
        """() => { const find = (type) => app.graph.findNodesByType(type)[0];
            const node = LiteGraph.createNode("PassVae");
            app.graph.add(node);
            find("KSampler").connect(0, node, "latent");
            find("DemoVAELoader").connect(0, node, "vae");
            node.connect(0, find("VAEDecode"), 0);
            node.connect(1, find("VAEDecode"), 1) }"""
    )
    comfy.speed_up()
    assert runs_of(comfy.queue())[0]["cache"]["name"] == "Speed Up"


# As in KJNodes, a Get node finds its Set in its own graph or in an outer one.
SET_AND_GET = """(isInside) => {
    class Virtual extends LGraphNode { isVirtualNode = true }
    LiteGraph.registerNodeType("Set", class extends Virtual {
        constructor() { super("Set"); this.addInput("value", "*") } });
    LiteGraph.registerNodeType("Get", class extends Virtual {
        constructor() { super("Get"); this.addOutput("value", "*") }
        findSetter() { return app.graph.getNodeById(this.properties.setter) }
        getInputLink() { return isInside ? null : this.findSetter().getInputLink(0) }
        resolveVirtualOutput() {
            const link = this.findSetter().getInputLink(0);
            if (isInside) return { node: app.graph.getNodeById(link.origin_id), slot: 0 };
        }
    });
    const users = [["KSampler", "model"], ["VAEDecode", "vae"]].flatMap(([type, name]) => {
        const [user] = app.graph.findNodesByType(type);
        const [set, get] = ["Set", "Get"].map((kind) => LiteGraph.createNode(kind));
        for (const node of [set, get]) app.graph.add(node);
        user.getInputNode(user.findInputSlot(name)).connect(0, set, 0);
        get.properties.setter = set.id;
        get.connect(0, user, name);
        return [user, get];
    });
    if (isInside) app.graph.convertToSubgraph(new Set(users));
}"""


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_model_and_a_vae_that_come_from_get_nodes(comfy, demo, is_inside):
    workflow = demo("flux_auto_cache")
    ui_node(workflow, "SlipstreamAutoCache")["mode"] = 4
    comfy.load(workflow)
    comfy.page.evaluate(SET_AND_GET, is_inside)
    before = without_ours(comfy.prompt())
    comfy.speed_up()
    assert without_ours(comfy.prompt()) == before
    assert runs_of(comfy.queue())[0]["cache"]["name"] == "Speed Up"
