"""Other packs' cache nodes over the API and through the harness."""

import json

import pytest

from slipstream.harness.errors import HarnessError
from support.graphs import WORKFLOWS, node_id, report_of, with_old_node

TEACACHE = {"model_type": "flux", "rel_l1_thresh": 0.6}


@pytest.fixture
def queue_old(server, example):
    def queue(class_type, **inputs):
        prompt = example(
            "flux_teacache", "KSampler.steps=20", "SlipstreamStepTiming.always_resample=true"
        )
        cache = node_id(prompt, "SlipstreamTeaCache")
        # As scripts send it: with no `_meta`.
        prompt[cache] = {
            "class_type": class_type,
            "inputs": {"model": prompt[cache]["inputs"]["model"], **inputs},
        }
        return report_of(server.client.execute(prompt, 120))["runs"][0]

    return queue


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({"start_percent": 0.2, "end_percent": 0.9, "cache_device": "cpu"}, (0.2, 0.9, "cpu", -1)),
        ({"start_percent": 0.2, "end_percent": 0.9}, (0.2, 0.9, "default", -1)),
        ({"max_skip_steps": 1}, (0, 1, "default", 1)),
    ],
)
def test_every_layout_of_teacache(queue_old, inputs, expected):
    run = queue_old("TeaCache", **TEACACHE, **inputs)
    assert tuple(run["cache"]["settings"].values()) == ("flux", 0.6, *expected, None)
    assert run["calls_reused"] > 0


def test_wavespeeds_window_is_in_sigmas(queue_old):
    settings = {"residual_diff_threshold": 0.99, "max_consecutive_cache_hits": -1}
    run = queue_old(
        "ApplyFBCacheOnModel", object_to_patch="diffusion_model", start=0.22, end=0.72, **settings
    )
    assert [step["index"] for step in run["steps"] if step["state"] == "reused"] == [*range(5, 15)]
    assert run["cache"]["settings"].items() >= {"Fn": 1, "Bn": 0, "warmup": 0}.items()


@pytest.mark.parametrize(
    ("name", "words"), [("hidream_i1_full", "is not for this model"), ("cogvideo", "not in")]
)
def test_an_unsupported_model_type_is_named(queue_old, name, words):
    with pytest.raises(HarnessError, match=f"{name}' {words}"):
        queue_old("TeaCache", model_type=name, rel_l1_thresh=0.3)


@pytest.mark.parametrize(
    ("kind", "widgets", "expected"),
    [
        ("TeaCache", ["flux", 0.6, 0.1, 0.9, "cuda"], {"start_percent": 0.1, "end_percent": 0.9}),
        ("TeaCache", ["flux", 0.4, 1.0, 1.0, "cuda"], {"start_percent": 1}),
        ("TeaCache", ["flux", 0.4, 3, 1], {"start_percent": 0, "max_consecutive_skips": 3}),
        ("TeaCache", ["flux", 0.4, 0, 1, "cuda", 2], {"max_consecutive_skips": 2}),
        (
            "TeaCacheForImgGen",
            [True, "flux", 0.3, 25],
            {"model_type": "flux", "rel_l1_thresh": 0.3},
        ),
        ("TeaCacheForImgGen", [False, "flux", 0.3], {"rel_l1_thresh": 0}),
        ("TeaCacheForImgGen", ["flux", 0.3, 25], {"model_type": "flux", "rel_l1_thresh": 0.3}),
        ("TeaCacheForVidGen", ["wan2.1_t2v_14B", 0.2], {"model_type": "wan2.1_t2v_14B"}),
        ("MagCache", ["flux", 0.24, 0.1, 5], {"start_percent": 0.1, "max_consecutive_skips": 5}),
        (
            "WanVideoTeaCacheKJ",
            [0.2, 0.1, 0.9, "offload_device", "14B"],
            {"model_type": "wan2.1_t2v_14B", "cache_device": "cpu", "end_percent": 0.9},
        ),
        ("WanVideoTeaCacheKJ", [0.03, 0.1, 1, "main_device", "disabled"], {"rel_l1_thresh": 0.3}),
        ("CacheDiT_Model_Optimizer", [True, "Auto", 2, 0, True], {"warmup": 2, "rdt": 0.24}),
        ("CacheDiT_LTX2_Optimizer", [False, 10, 5, 0.001, True], {"warmup": 10, "rdt": 0}),
        ("WanCacheOptimizer", [True, 3, 2, True], {"warmup": 3}),
        ("ApplyTeaCachePatch", [0.3], {"model_type": "auto", "rel_l1_thresh": 0.3}),
        ("ApplyTeaCachePatchAdvanced", [0.3, 0.1, 0.8], {"start_percent": 0.1, "end_percent": 0.8}),
        ("ApplyFirstBlockCachePatch", [0.12], {"rdt": 0.12, "warmup": 0}),
        ("ApplyFirstBlockCachePatchAdvanced", [0.12, 0.2, 0.9], {"start_percent": 0.2}),
        ("TeaCache", ["flux", 0.6, 1], {"start_percent": 0, "max_consecutive_skips": 1}),
        (
            "ApplyFBCacheOnModel",
            ["diffusion_model", 0.3, 0, 1, 2],
            {"rdt": 0.3, "max_continuous_cached_steps": 2},
        ),
    ],
)
def test_old_ui_files_run_headless(run_json, tmp_path, kind, widgets, expected):
    family = "wan" if "Wan" in kind or "Vid" in kind else "flux"
    example = json.loads((WORKFLOWS / f"{family}_teacache.json").read_bytes())
    workflow = with_old_node(example, kind, widgets)
    (tmp_path / "old.json").write_text(json.dumps(workflow))
    code, result = run_json("old.json", "--demo-models", "--set", "KSampler.steps=4")
    assert code == 0, result
    assert result["runs"][0]["cache"]["settings"].items() >= expected.items()


def test_a_forward_overrider_passes_the_model_on(queue_old):
    run = queue_old("FluxForwardOverrider")
    assert (run["cache"], run["blocks_run"]) == (None, run["blocks_total"])
