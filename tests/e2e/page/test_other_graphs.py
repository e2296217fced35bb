"""Speed Up in other people's graphs, by the page's command and by --speed-up alike."""

import json
import time
from dataclasses import replace

import pytest

from slipstream.harness.demo.swap import DEMO_SERVER
from slipstream.harness.graphs.conversion import converted
from slipstream.harness.graphs.speeding_up import sped_up
from slipstream.harness.host import PACK_ROOT
from slipstream.harness.server import running_server
from support.graphs import empty_store, in_a_loop, node_id, ui_node

NODE, TEACACHE = "SlipstreamSpeedUp", "SlipstreamTeaCache"
pytestmark = pytest.mark.classic_is_enough


def node(kind, **inputs):
    links = {k: [v, 0] if isinstance(v, str) and v.isdigit() else v for k, v in inputs.items()}
    return {"class_type": kind, "inputs": links}


def sampler(kind, model, latent="4", **more):
    return node(kind, **model, positive="3", latent_image=latent, seed=1, steps=20, **more)


def k_sampler(model, latent="4"):
    how = {"negative": "3", "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    return sampler("KSampler", {"model": model}, latent, denoise=1.0, **how)


def graph(*more):
    """Node 1 is the MODEL and 5 the VAE. The new ones count from 10, and the last is decoded."""
    return {
        "1": node("UNETLoader", unet_name="demo_flux.safetensors", weight_dtype="default"),
        "2": node("DemoCLIPLoader"),
        "3": node("CLIPTextEncode", clip="2", text="red ball grass left"),
        "4": node("EmptySD3LatentImage", width=48, height=48, batch_size=1),
        "5": node("DemoVAELoader", family="flux"),
        "6": node("VAEDecode", samples=str(9 + len(more)), vae="5"),
        "7": node("PreviewImage", images="6"),
        **{str(number): each for number, each in enumerate(more, 10)},
    }


def sources(prompt, key, name):
    """Lists the classes that a MODEL passes through, the last first."""
    source = prompt[prompt[key]["inputs"][name][0]]
    more = (
        sources(prompt, prompt[key]["inputs"][name][0], "model")
        if "model" in source["inputs"]
        else []
    )
    return [source["class_type"], *more]


@pytest.fixture(params=["page", "flag on a prompt", "flag on a workflow"])
def edit(request, comfy, server, capsys):
    """Gives the sped-up prompt, and what the user was told."""

    def run(prompt, change=lambda workflow: None):
        info = server.client.object_info
        comfy.page.evaluate("(prompt) => app.loadApiJson(prompt, 'theirs')", prompt)
        change(workflow := comfy.saved())
        if request.param == "flag on a prompt":
            return sped_up(prompt, info), capsys.readouterr().err
        if request.param == "flag on a workflow":
            return converted(sped_up(workflow, info), info), capsys.readouterr().err
        comfy.load(workflow)
        comfy.page.evaluate("void (window.confirm_ = app.extensionManager.dialog.confirm)")
        comfy.page.evaluate("void (app.extensionManager.dialog.confirm = async () => true)")
        told = comfy.speed_up()
        comfy.page.evaluate("void (app.extensionManager.dialog.confirm = window.confirm_)")
        return converted(comfy.saved(), info), told

    return run


def with_a_detailer(cache):
    pipe = node("ToPipe", model="10")
    return graph(cache, k_sampler("10"), pipe, sampler("PipeDetailer", {"pipe": "12"}, "11"))


def test_a_cache_stays_for_a_detailer_on_a_pipe(edit, example):
    teacache = example("flux_teacache")
    teacache = teacache[node_id(teacache, TEACACHE)]
    teacache["inputs"]["model"] = ["1", 0]
    after, told = edit(with_a_detailer(teacache))
    assert sources(after, "11", "model") == [NODE, TEACACHE, "UNETLoader"]
    assert sources(after, "12", "model") == [TEACACHE, "UNETLoader"]
    assert "13" in told and "through a pipe" in told


def test_spectrum_is_a_cache_and_stays_where_it_is_shared(edit):
    spectrum = node("SpectrumApplyFlux", model="1")
    shared = with_a_detailer(spectrum) | {"20": node("SpectrumApplyFlux", model="1")}
    shared |= {"21": k_sampler("20", "13"), "6": node("VAEDecode", samples="21", vae="5")}
    after, told = edit(shared)
    assert sources(after, "21", "model") == [NODE, "UNETLoader"]
    assert sources(after, "11", "model") == ["SpectrumApplyFlux", "UNETLoader"]
    assert "shares its cache" in told


def test_each_model_of_a_sampler_gets_one(edit):
    low = node("ModelSamplingSD3", model="1", shift=3.0)
    after, _ = edit(graph(low, sampler("TwoExperts", {"model_high": "1", "model_low": "10"})))
    assert sources(after, "11", "model_high") == [NODE, "UNETLoader"]
    assert sources(after, "11", "model_low") == [NODE, "ModelSamplingSD3", "UNETLoader"]


def test_a_context_node_is_no_sampler(edit):
    before = node("Context", model="1", vae="5", latent="4")
    prompt = graph(
        before, k_sampler(["10", 1], ["10", 3]), node("Context", base_ctx="10", latent="11")
    )
    after, _ = edit(prompt | {"6": node("VAEDecode", samples=["12", 3], vae=["12", 2])})
    assert sources(after, "11", "model") == [NODE, "Context", "UNETLoader"]
    assert after[node_id(after, NODE)]["inputs"]["vae"] == ["5", 0]


def test_use_everywhere_s_links_are_followed(edit):
    def broadcast(workflow):
        sent = []
        for kind, name in (("KSampler", "model"), ("VAEDecode", "vae")):
            user = ui_node(workflow, kind)
            slot = [each["name"] for each in user["inputs"]].index(name)
            (link,) = (
                each for each in workflow["links"] if each[0] == user["inputs"][slot]["link"]
            )
            workflow["links"].remove(link)
            user["inputs"][slot]["link"] = None
            ends = {"downstream": user["id"], "downstream_slot": slot, "upstream": str(link[1])}
            sent.append(ends | {"upstream_slot": 0, "controller": 10, "type": link[5]})
        workflow["extra"]["ue_links"] = sent

    after, _ = edit(graph(node("AnythingEverywhere", anything="1"), k_sampler("1")), broadcast)
    assert sources(after, "11", "model") == [NODE, "UNETLoader"]
    assert after[node_id(after, NODE)]["inputs"]["vae"] == after["6"]["inputs"]["vae"] == ["5", 0]


def test_a_double_click_adds_one_report(comfy):
    comfy.page.evaluate("(prompt) => app.loadApiJson(prompt, 'theirs')", graph(k_sampler("1")))
    comfy.page.evaluate(
        "() => void app.graph.convertToSubgraph(new Set([app.graph.getNodeById(10)]))"
    )
    comfy.load(comfy.saved())
    press = "app.extensionManager.command.execute('Slipstream.SpeedUpWorkflow')"
    comfy.page.evaluate(f"Promise.all([{press}, {press}])")
    kinds = [each["class_type"] for each in comfy.prompt().values()]
    assert kinds.count("SlipstreamTimingReport") == kinds.count(NODE) == 1


@pytest.fixture
def run(run_json, tmp_path, server):
    def with_the_flag(prompt, *flags):
        empty_store(server)
        (tmp_path / "theirs.json").write_text(json.dumps(prompt))
        code, result = run_json("theirs.json", "--speed-up", *flags)
        assert code == 0, result
        return result

    return with_the_flag


def test_a_total_has_both_experts_and_names_what_it_leaves_out(run):
    experts = sampler("TwoExperts", {"model_high": "1", "model_low": "1"})
    pipe = node("ToPipe", model="1"), sampler("PipeDetailer", {"pipe": "11"}, "10")
    result = run(graph(experts, *pipe))
    assert result["work"]["plain"] == 20 and len(result["runs"]) == 2 and result["pinned"]
    assert ["PipeDetailer" in each for each in result["work"]["left_out"]] == [True]


def test_a_sampler_that_runs_for_some_cases_only(run, tmp_path):
    second = k_sampler("1", "10")
    second["inputs"] |= {"steps": 12, "denoise": 0.5}
    switch = node("ComfySwitchNode", switch=False, on_false="10", on_true="11")
    prompt = graph(k_sampler("1"), second, switch)
    assert not run(prompt)["pinned"]
    (tmp_path / "cases.jsonl").write_text('{"12.switch": false}\n{"12.switch": true}\n')
    assert run(prompt, "--cases", "cases.jsonl")["work"]["plain"] == 20 + 20 + 12


def speed_up(kind=NODE):
    given = {"vae": "5", "fidelity": 25} if kind == NODE else {"speedup": 2.0}
    return node(kind, model="1", **given)


def sampled_in_loops(client, kind):
    counts = []
    for passes in (2, 2, 2, 3):
        prompt = in_a_loop(graph(speed_up(kind), k_sampler("10")), passes)
        events = client.execute(prompt, 120).events
        counts.append(sum(each.kind == "slipstream.run" for each in events))
    return counts


def test_a_loop_samples_the_passes_that_it_would_with_another_cache(server):
    found = [sampled_in_loops(server.client, kind) for kind in (NODE, "SlipstreamAutoCache")]
    assert found == [[2, 0, 0, 1]] * 2


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["--cache-classic", "--cache-lru=50", "--cache-none"])
def test_so_it_does_under_each_cache_mode(pytestconfig, mode):
    packs = (*DEMO_SERVER.packs, PACK_ROOT / "tests" / "support" / "look_alikes")
    options = replace(DEMO_SERVER, cpu=True, arguments=(mode,), packs=packs)
    with running_server(pytestconfig.host, options) as own:
        assert sampled_in_loops(own.client, NODE) == sampled_in_loops(
            own.client, "SlipstreamAutoCache"
        )


def test_a_queue_s_history_grows_in_proportion_to_its_tiles(server, pytestconfig):
    found = []
    for tiles in (20, 200) if pytestconfig.getoption("thorough") else (4, 40):
        store, started = empty_store(server), time.perf_counter()
        prompt = graph(speed_up(), sampler("Tiles", {"model": "10"}, tiles=tiles))
        execution = server.client.execute(prompt, 600)
        runs = [each.data["run"] for each in execution.events if each.kind == "slipstream.run"]
        outside = time.perf_counter() - started - sum(run["total_ms"] for run in runs) / 1000
        entry = server.client.get(f"/history/{execution.prompt_id}")[execution.prompt_id]
        found.append(len(json.dumps(entry)) / tiles)
        print(f"{tiles} tiles: {found[-1]:.0f} bytes and {outside / tiles:.3f} s each")
        plans = [each["plan"] for each in entry["prompt"][3]["slipstream_speed_up"]]
        assert plans == [None] * (tiles - 1) + [runs[-1]["cache"]["plan"]] and plans[-1]
        (pictures,) = (json.loads(each.read_bytes())["pictures"] for each in store.glob("*.json"))
        assert [each["is_tile"] for each in pictures].count(False) == 1
    assert found[1] < found[0]
