"""Timing Report through ComfyUI's own queue, with its node cache on."""

import copy
import json
from datetime import date

from support.graphs import SAMPLES, node_id, report_of


def queue(server, prompt):
    return server.client.execute(prompt, 120)


def test_the_report_reaches_history_a_string_and_a_file(server, example, tmp_path):
    prompt = example("flux_cache_dit", "KSampler.steps=8", "KSampler.seed=101")
    reporter = node_id(prompt, "SlipstreamTimingReport")
    prompt["text"] = {"class_type": "PreviewAny", "inputs": {"source": [reporter, 0]}}
    execution = queue(server, prompt)
    report = report_of(execution)
    server.client.download(execution.outputs[reporter]["files"][0], tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_bytes()) == report
    assert json.loads(execution.outputs["text"]["text"][0]) == report
    (run,) = report["runs"]
    assert (run["prompt_id"], run["sampler_node"]) == (
        execution.prompt_id,
        node_id(prompt, "KSampler"),
    )
    assert run["cache_node"] == node_id(prompt, "SlipstreamCacheDiT")
    assert f"Slipstream {run['cache']['message']}" in server.log()


def test_a_requeue_never_passes_old_numbers_off_as_new(server, example):
    prompt = example("flux_teacache", "KSampler.steps=4", "KSampler.seed=102")
    assert len(report_of(queue(server, prompt))["runs"]) == 1
    again = report_of(queue(server, prompt))
    assert again["runs"] == []
    assert "reused the sampler's earlier result" in again["note"]
    prompt[node_id(prompt, "KSampler")]["inputs"]["seed"] = 103
    assert [run["settings"]["seed"] for run in report_of(queue(server, prompt))["runs"]] == [103]


def test_always_resample_measures_every_queue(server, example):
    prompt = example(
        "flux_teacache", "KSampler.steps=4", "SlipstreamStepTiming.always_resample=true"
    )
    assert [len(report_of(queue(server, prompt))["runs"]) for _ in range(2)] == [1, 1]


def test_samplers_stay_apart_and_a_report_covers_those_before_it(server, example):
    prompt = example("flux_teacache", "KSampler.steps=4", "KSampler.seed=104")
    first, early = node_id(prompt, "KSampler"), node_id(prompt, "SlipstreamTimingReport")
    prompt["second"] = copy.deepcopy(prompt[first])
    prompt["second"]["inputs"].update(latent_image=[first, 0], steps=3, denoise=0.5)
    prompt["aside"] = copy.deepcopy(prompt[first])
    prompt["aside"]["inputs"].update(steps=2)
    for sampler in ("second", "aside"):
        prompt[f"{sampler} report"] = copy.deepcopy(prompt[early])
        prompt[f"{sampler} report"]["inputs"]["after"] = [sampler, 0]
    outputs = queue(server, prompt).outputs

    def covered(node):
        runs = outputs[node]["slipstream_report"][0]["runs"]
        return [(run["sampler_node"], len(run["steps"])) for run in runs]

    assert covered(early) == [(first, 4)]
    assert covered("second report") == [(first, 4), ("second", 3)]
    assert covered("aside report") == [("aside", 2)]


def fields(value, path=""):
    if isinstance(value, dict):
        return {
            f
            for key, item in value.items()
            for f in {f"{path}.{key}", *fields(item, f"{path}.{key}")}
        }
    return {f for item in value for f in fields(item, path)} if isinstance(value, list) else set()


def test_reports_keep_every_field_of_version_1(server, example):
    sample = json.loads((SAMPLES / "timing_v1.json").read_bytes())
    report = report_of(
        queue(server, example("flux_cache_dit", "KSampler.steps=6", "KSampler.seed=105"))
    )
    assert (report["format"], report["version"]) == (sample["format"], sample["version"])
    assert fields(sample) <= fields(report)


def test_two_equal_cache_nodes_each_get_their_own_samplers_run(server, example):
    prompt = example("flux_auto_cache", "KSampler.steps=8", "KSampler.seed=106")
    first, cache = node_id(prompt, "KSampler"), node_id(prompt, "SlipstreamAutoCache")
    prompt["twin"], prompt["second"] = (copy.deepcopy(prompt[key]) for key in (cache, first))
    prompt["second"]["inputs"].update(model=["twin", 0], latent_image=[first, 0], denoise=0.5)
    prompt[node_id(prompt, "SlipstreamTimingReport")]["inputs"]["after"] = ["second", 0]
    assert [run["cache_node"] for run in report_of(queue(server, prompt))["runs"]] == [
        cache,
        "twin",
    ]


def test_a_renumbered_encode_cache_stays_in_the_report(server, example):
    prompt = example("qwen_edit_encode_cache", "KSampler.steps=2")
    queue(server, prompt)
    old = node_id(prompt, "SlipstreamEncodeCache")
    prompt = json.loads(json.dumps(prompt).replace(f'["{old}", ', '["moved", '))
    prompt["moved"] = prompt.pop(old)
    prompt[node_id(prompt, "DemoLoadImage")]["inputs"]["image"] = "one that no test has used"
    assert {tally["node"] for tally in report_of(queue(server, prompt))["encode_caches"]} == {
        "moved"
    }


def test_the_prefix_may_hold_a_date(server, example):
    prefix = "SlipstreamTimingReport.filename_prefix=%date:yyyy-MM-dd%/at_%date:yy.M%"
    prompt, days = example("flux_teacache", "KSampler.steps=2", prefix), [date.today()]
    (file,) = queue(server, prompt).outputs[node_id(prompt, "SlipstreamTimingReport")]["files"]
    days.append(date.today())
    expected = [(day.isoformat(), f"at_{day:%y}.{day.month}_00001_.json") for day in days]
    assert (file["subfolder"], file["filename"]) in expected


def test_a_model_that_the_queue_s_clock_cannot_read_does_not_end_the_queue(server, example):
    prompt = example("flux_teacache", "KSampler.steps=2", "KSampler.seed=107")
    report = report_of(queue(server, prompt | {"odd": {"class_type": "OddModel", "inputs": {}}}))
    server.client.request("POST", "/free", json={"unload_models": True})
    assert len(report["runs"]) == 1
    assert "could not time a node's stage" in server.log()
