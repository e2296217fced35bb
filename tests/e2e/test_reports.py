"""Timing Report through ComfyUI's own queue, with its node cache on."""

import copy
import json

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
