"""Whatever feeds an old node's input, replacing the node keeps the value or names the change."""

import uuid

import pytest

from slipstream.nodes.other_packs.old_nodes import OLD_NODES

pytestmark = pytest.mark.classic_is_enough
VALUES = {
    **{"rel_l1_thresh": 0.275, "residual_diff_threshold": 0.075, "magcache_thresh": 0.1},
    **dict.fromkeys(("start_percent", "start", "start_at", "retention_ratio"), 0.15),
    **dict.fromkeys(("end_percent", "end", "end_at"), 0.85),
    **dict.fromkeys(("max_skip_steps", "max_consecutive_cache_hits", "magcache_K"), 2),
    **dict.fromkeys(("warmup_steps", "skip_interval", "steps", "start_step", "end_step"), 5),
    **{"model_type": "flux", "cache_device": "cpu", "backend": "inductor", "noise_scale": 0.01},
    **{"coefficients": "disabled", "wan_coefficients": "disabled", "object_to_patch": "x"},
    **dict.fromkeys(("enable", "enable_teacache", "print_summary", "fullgraph", "dynamic"), True),
    "mode": "default",
}


def node(key, kind, inputs=(), outputs=(), values=(), mode=0):
    return {
        **{"id": key, "type": kind, "pos": [key * 50, 0], "size": [200, 200], "mode": mode},
        **{"inputs": list(inputs), "outputs": list(outputs), "widgets_values": list(values)},
        **{"flags": {}, "order": 0, "properties": {}},
    }


def socket(name, link=None):
    kind = "FLOAT" if isinstance(VALUES[name], float) else "INT"
    return {"name": name, "type": kind, "widget": {"name": name}, "link": link}


def in_a_subgraph(key, nodes, fed, values):
    """`fed` has a node, a slot and a name for each value that the subgraph's node holds."""
    edge, name = {"bounding": [0, 0, 100, 100]}, str(uuid.uuid4())
    graph = {"id": name, "name": "Old", "version": 1, "state": {}, "nodes": nodes, "outputs": []}
    graph |= {"inputNode": edge | {"id": -10}, "outputNode": edge | {"id": -20}, "widgets": []}
    graph |= {"inputs": [], "links": [], "groups": [], "revision": 0, "config": {}}
    sockets = []
    for index, (target, slot, widget) in enumerate(fed):
        link = target["inputs"][slot]["link"] = key + index
        own = {"name": f"{widget}_{index}", "type": socket(widget)["type"]}
        graph["inputs"].append(own | {"id": str(uuid.uuid4()), "linkIds": [link]})
        ends = {"origin_id": -10, "origin_slot": index, "target_id": target["id"]}
        graph["links"].append(ends | {"id": link, "target_slot": slot, "type": own["type"]})
        sockets.append(own | {"widget": {"name": own["name"]}, "link": None})
    return graph, node(key, name, sockets, values=values)


def with_every_old_node(way, mode):
    """The numbers that are fed from elsewhere are stale in the old nodes themselves."""
    nodes, links, fed, subgraphs = [], [], [], []
    for key, (kind, old) in enumerate(OLD_NODES.items(), 1):
        names = [name for name in old.widgets if type(VALUES[name]) in (int, float)]
        names *= way != "widget"
        values = [0 if name in names else VALUES[name] for name in old.widgets]
        inputs = [{"name": "model", "type": "MODEL", "link": None}, *map(socket, names)]
        outputs = [{"name": "MODEL", "type": "MODEL", "links": []}]
        nodes.append(node(key, kind, inputs, outputs, values, mode))
        fed += [(nodes[-1], slot, name) for slot, name in enumerate(names, 1)]
    for key, (target, slot, name) in enumerate(fed * (way == "primitive"), 100):
        target["inputs"][slot]["link"], output = key, socket(name) | {"links": [key]}
        nodes.append(node(key, "PrimitiveNode", [], [output], [VALUES[name], "fixed"]))
        links.append([key, key, 0, target["id"], slot, output["type"]])
    for key in {"promoted": [200], "nested": [200, 300]}.get(way, []):
        graph, holder = in_a_subgraph(key, nodes, fed, [VALUES[name] for *_, name in fed])
        subgraphs.append(graph)
        nodes, fed = [holder], [(holder, slot, name) for slot, (*_, name) in enumerate(fed)]
    workflow = {"nodes": nodes, "links": links, "definitions": {"subgraphs": subgraphs}}
    return workflow | {"version": 0.4, "last_node_id": 400, "last_link_id": 400}


FROM_ITS_MENU = """() => { const nodes = [app.graph, ...app.graph.subgraphs.values()]
        .flatMap((graph) => graph.nodes).filter((node) => node.has_errors);
    const slipstream = app.extensions.find(({ name }) => name === "slipstream");
    const entries = nodes.flatMap((node) => slipstream.getNodeMenuItems(node));
    if (entries.length < nodes.length) return false;
    for (const entry of entries) entry.callback();
    return true }"""
TURN_ON_AND_LIST = """() => [app.graph, ...app.graph.subgraphs.values()]
    .flatMap((graph) => graph.nodes).filter((node) => node.comfyClass && !node.subgraph)
    .map((node) => [node.id, Object.assign(node, { mode: 0 }).pos[0] / 50,
        `${node.properties.slipstream_replaced} ${node.title}`])"""

# It takes a queue that a test has begun, or else queues until the page accepts.
QUEUED = """async () => { let queued = await window.queued;
    delete window.queued;
    for (let tries = 0; !queued?.output && tries < 200; tries++)
        queued = await app.graphToPrompt().catch(() => new Promise((go) => setTimeout(go, 50)));
    return queued.output }"""


@pytest.mark.parametrize(
    ("way", "is_bypassed"),
    [(way, False) for way in ("widget", "primitive", "promoted", "nested")]
    + [("primitive", True), ("promoted", True)],
)
def test_every_old_node_keeps_every_value(comfy, way, is_bypassed):
    comfy.load(with_every_old_node(way, 4 * is_bypassed))
    comfy.load(comfy.saved())  # As after a switch of tabs, or an undo.
    if is_bypassed:
        comfy.page.wait_for_function(FROM_ITS_MENU)
    else:
        comfy.replace_node()
    assert_every_value_is_kept(comfy, way)


@pytest.mark.parametrize("way", ["widget", "primitive", "promoted"])
def test_replacing_and_queueing_before_the_server_has_answered(comfy, way):
    held = []
    with comfy.page.route("**/slipstream/replacement", lambda route: held.append(route)):
        comfy.load(with_every_old_node(way, 0))
        comfy.replace_node()
        notes = [note for *_, note in comfy.page.evaluate(TURN_ON_AND_LIST)]
        assert all("have not been carried over" in note for note in notes)
        comfy.page.evaluate("() => { window.queued = app.graphToPrompt().catch(String) }")
        for route in held:
            route.continue_()
    if way == "promoted":  # That queue could not see the links that came late.
        assert "still waiting for the server. Queue it again" in comfy.page.evaluate("queued")
    assert_every_value_is_kept(comfy, way)


def assert_every_value_is_kept(comfy, way):
    comfy.page.evaluate(TURN_ON_AND_LIST)
    prompt = {
        key.split(":")[-1]: each["inputs"] for key, each in comfy.page.evaluate(QUEUED).items()
    }
    listed = comfy.page.evaluate(TURN_ON_AND_LIST)
    assert len(listed) == len(OLD_NODES)
    for key, place, note in listed:
        kind, old = list(OLD_NODES.items())[round(place) - 1]
        wanted = old.inputs({name: VALUES[name] for name in old.widgets})
        changed = {name for name, value in wanted.items() if prompt[str(key)][name] != value}
        assert ("nearest match" in note) == ("nearest match" in old.note), note
        if kind == "WanVideoTeaCacheKJ" and way != "widget":
            assert changed == {"rel_l1_thresh"} and "the scale of rel_l1_thresh" in note
        elif kind == "MagCache" and way != "widget":  # An instance at 0 must stay off.
            assert prompt[str(key)]["rel_l1_thresh"] == 0.1 and "scale of magcache_thresh" in note
        else:
            assert not changed, (kind, prompt[str(key)])
    comfy.errors[:] = [error for error in comfy.errors if "slipstream" in error.lower()]
