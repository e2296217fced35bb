"""Workers give what one process gives, within 1e-4 in fp32."""

import functools
from dataclasses import replace

import folder_paths
import nodes
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_model_advanced import ModelSamplingSD3

from slipstream.harness.demo.sampling import random_text
from slipstream.runtime.models.families.wan import Wan
from slipstream.runtime.models.registry import FAMILIES
from slipstream.runtime.models.shard_plan import PerToken, ShardPlan
from support import patches
from support.models import auto_cache, cache_dit, empty_latent, learning, sample, teacache
from support.workers import in_workers
from support.workers.loading import alone, assert_close, spread, workers_of

pytestmark = pytest.mark.usefixtures("two")
SIDE = 10  # 25 tokens a frame, and 3 frames: uneven on 2 ranks and on 4
IMAGE = {"concat_latent_image": patches.seeded(1, 16, 3, SIDE, SIDE)}
KONTEXT = {"reference_latents": [patches.seeded(1, 16, 14, 12)]}
VARIANTS = {
    "flux": ("flux", {}),
    "flux, 3 heads": ("flux_3_heads", {}),
    "kontext": ("flux", KONTEXT),
    "controlnet": ("flux", {"control": patches.FixedControl()}),
    "kontext with controlnet": ("flux", KONTEXT | {"control": patches.FixedControl()}),
    "wan": ("wan", {}),
    "wan, 3 heads": ("wan_3_heads", {}),
    "wan 2.1 i2v": ("wan21_i2v", IMAGE),
    "wan 2.2 i2v": ("wan22_i2v", IMAGE),
    "wan 2.2 5b": ("wan22_5b", {}),
    "vace": (
        "vace",
        {"vace_frames": [patches.seeded(1, 32, 3, SIDE, SIDE, seed=i) for i in (1, 2)]},
    ),
}


def job(model, extras=None, steps=3, side=SIDE, tokens=7, **options):
    latent = empty_latent(model, side=side, frames=3)
    if latent.shape[1] == 48:  # a start frame, which gives each frame its own timestep
        options["noise_mask"] = torch.ones_like(latent[:, :1]).index_fill(2, torch.tensor(0), 0)
    text = {
        "positive": random_text(1, tokens, **extras or {}),
        "negative": random_text(2, tokens, **extras or {}),
    }
    return sample(model, steps, latent, **{"cfg": 2.0, **text, **options})


@functools.cache
def in_one_process(variant, steps=3):
    kind, extras = VARIANTS[variant]
    return job(alone(kind), extras, steps)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ({"layout": "ulysses"}, "Ulysses 2"),
        ({"layout": "ring"}, "Ring 2"),
        ({"cfg_parallel": True}, "CFG 2"),
    ],
    ids=["ulysses", "ring", "cfg"],
)
def test_two_ranks(variant, options, layout):
    kind, extras = VARIANTS[variant]
    ours, expected = job(spread(kind, **options), extras), in_one_process(variant)
    assert_close(ours, expected)
    assert ours.run["parallel"]["layout"] == layout
    assert ours.blocks == 0 < ours.run["blocks_run"]  # none in this process


@pytest.mark.parametrize(
    "variant", ["flux, 3 heads", "kontext with controlnet", "wan 2.2 5b", "vace"]
)
@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ({"layout": "hybrid"}, "Ulysses 2 x Ring 2"),
        ({"layout": "ulysses", "cfg_parallel": True}, "CFG 2 x Ulysses 2"),
        ({"layout": "ulysses"}, "Ulysses 4"),
    ],
    ids=["hybrid", "cfg x ulysses", "ulysses"],
)
def test_four_ranks(four, variant, options, layout):
    kind, extras = VARIANTS[variant]
    ours = job(spread(kind, four, **options), extras, 2)
    assert_close(ours, in_one_process(variant, 2))
    assert ours.run["parallel"]["layout"] == layout


@pytest.mark.parametrize("layout", ["ulysses", "ring"])
@pytest.mark.parametrize(
    ("kind", "layer", "shares"),
    [("wan", "blocks.1.ffn.0", [37, 38]), ("flux", "double_blocks.1.img_mlp.0", [12, 13])],
)
def test_each_rank_computes_only_its_share_of_the_tokens(kind, layer, shares, layout):
    """Ranks that each computed everything would give the same results, and no speed."""
    model = spread(kind, layout=layout)
    job(model, steps=1)
    run = model.model.remote.workers.run
    run(functools.partial(in_workers.watch_tokens, layer=layer), 60)
    job(model, steps=1)
    assert sorted(run(in_workers.tokens_seen, 60)) == shares


def test_the_ksampler_node_with_an_object_patch():
    def ksampler(model):
        model, latent = ModelSamplingSD3().patch(model, 3.0)[0], {"samples": empty_latent(model)}
        with torch.inference_mode():
            (result,) = nodes.KSampler().sample(
                model, 1, 4, 3.0, "uni_pc", "simple", random_text(1), random_text(2, 11), latent
            )
        return result["samples"]

    torch.testing.assert_close(
        ksampler(spread("wan_2_heads")), ksampler(alone("wan_2_heads")), rtol=0, atol=1e-4
    )


def test_cfg_parallel_uses_every_rank_at_cfg_1():
    ours = job(spread("wan_2_heads", cfg_parallel=True), cfg=1.0)
    assert ours.run["parallel"]["layout"] == "Ulysses 2"
    assert_close(ours, job(alone("wan_2_heads"), cfg=1.0))


@pytest.mark.parametrize("size", [{"side": 2}, {"tokens": 1}])
def test_fewer_tokens_than_ranks(size):
    ours = spread("flux", layout="ring")
    assert_close(job(cache_dit(ours), **size), job(cache_dit(alone("flux")), **size))


def test_an_attention_mask():
    mask = {"attention_mask": patches.seeded(1, 32, 32) * 3, "attention_mask_img_shape": (5, 5)}
    expected = job(alone("flux"), mask)
    assert not expected.equals(job(alone("flux")))
    for layout in ("ulysses", "ring"):
        assert_close(job(spread("flux", layout=layout), mask), expected)


def test_auto_takes_cfg_parallel_where_both_halves_have_work():
    model = spread("wan_2_heads")
    layouts = [job(model, cfg=cfg).run["parallel"]["layout"] for cfg in (2.0, 1.0)]
    assert layouts == ["CFG 2", "Ulysses 2"]


def test_a_long_sequence_is_exchanged_in_rounds_beside_the_computing():
    latent = torch.zeros(1, 16, 1, 6, 2 * 1031)  # 3,093 tokens
    ours = sample(spread("wan_5_heads", layout="ulysses"), 1, latent)
    assert_close(ours, sample(alone("wan_5_heads"), 1, latent))


@pytest.mark.parametrize("weight_dtype", ["fp8_e4m3fn", "fp8_e5m2"])
def test_fp8_weights(weight_dtype):
    ours = job(spread("flux", weight_dtype=weight_dtype))
    assert_close(ours, job(alone("flux", weight_dtype)))
    assert ours.error(job(alone("flux"))) > 1e-3


def test_bf16_compute():
    ours, theirs = spread("wan"), alone("wan")
    for model in (ours, theirs):
        model.set_model_compute_dtype(torch.bfloat16)
    assert job(ours).error(job(theirs)) < 0.02


CACHES = {
    "teacache": teacache,
    "teacache on the cpu": lambda model, *threshold: teacache(
        model, *threshold, cache_device="cpu"
    ),
    "cache-dit": cache_dit,
    "cache-dit, Bn and taylorseer": lambda model, *threshold: cache_dit(
        model, *threshold, Bn=1, calibrator="taylorseer"
    ),
}


def apart(executor, model, conds, *args):
    return [
        executor(model, [conds[0], None], *args)[0],
        executor(model, [None, conds[1]], *args)[1],
    ]


@pytest.mark.thorough(cache="teacache on the cpu", variant="vace")
@pytest.mark.thorough(cache="teacache on the cpu", variant="wan 2.2 5b")
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("kontext with controlnet", {"layout": "ulysses"}),
        ("wan 2.2 5b", {"layout": "ring"}),
        ("vace", {"cfg_parallel": True}),
    ],
)
def test_caches_decide_as_in_one_process(cache, variant, options):
    kind, extras = VARIANTS[variant]
    single = alone(kind)
    if "cfg_parallel" in options:
        single = patches.wrapped(single, apart, WrappersMP.CALC_COND_BATCH)
    always_skipping = job(CACHES[cache](single), extras, 9)
    distances = sorted({call["distance"] for call in always_skipping.calls if call["reused"]})
    threshold = sum(distances[-3:-1]) / 2  # so that some steps hit and some miss
    ours, expected = (
        job(CACHES[cache](model, threshold), extras, 9)
        for model in (spread(kind, **options), single)
    )
    assert {"below_threshold", "above_threshold"} <= {call["reason"] for call in expected.calls}
    for a, b in zip(
        *(sorted(r.calls, key=lambda c: c["conditioning"]) for r in (ours, expected)), strict=True
    ):
        assert (a["reason"], a["blocks_run"]) == (b["reason"], b["blocks_run"])
        assert (a["distance"] or 0) == pytest.approx(b["distance"] or 0, rel=1e-3)
    assert ours.message == expected.message
    assert_close(ours, expected)


@pytest.mark.parametrize("cfg_parallel", [False, True])
def test_auto_cache(cfg_parallel):
    ours, expected = (
        job(auto_cache(m), steps=12)
        for m in (spread("wan", cfg_parallel=cfg_parallel), alone("wan"))
    )
    assert ours.reused_steps == expected.reused_steps != []
    assert_close(ours, expected)


def test_both_experts_share_one_pool():
    def two_stages(high, low):
        first = job(cache_dit(high), IMAGE, 8, last_step=4)
        options = {"start_step": 4, "disable_noise": True, "positive": random_text(1, **IMAGE)}
        return sample(cache_dit(low), 8, first.latent, **options)

    before = workers_of()
    ours = two_stages(*(spread("wan22_i2v", seed=seed, layout="ring") for seed in (1, 2)))
    assert ours.reused_steps
    assert_close(ours, two_stages(alone("wan22_i2v", seed=1), alone("wan22_i2v", seed=2)))
    assert set(workers_of()) <= set(before)


def test_a_new_shard_plan_is_only_data_and_one_that_misses_attention_is_an_error():
    class Toy(Wan):
        shard_plan = ShardPlan(
            ("img",), {"blocks.*": {"freqs": PerToken()}}, ("blocks.*.self_attn",)
        )

    FAMILIES.insert(0, Toy)
    try:
        assert_close(job(cache_dit(spread("wan", layout="ring"))), job(cache_dit(alone("wan"))))
        Toy.shard_plan = replace(Toy.shard_plan, attention=())
        with pytest.raises(RuntimeError, match="attention in a way that Slipstream cannot share"):
            job(spread("wan", layout="ring"))
    finally:
        FAMILIES.remove(Toy)


@pytest.mark.parametrize("cfg_parallel", [False, True])
def test_a_profile_is_learned_and_applied(cfg_parallel, tmp_path, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "slipstream", ([str(tmp_path)], set()))
    model = spread("wan", cfg_parallel=cfg_parallel)
    assert job(learning(model), steps=8, seed=1).equals(job(model, steps=8, seed=1))
    ours, expected = (job(auto_cache(m, 2, "p"), steps=8) for m in (model, alone("wan")))
    assert ours.reused_steps == expected.reused_steps
    assert "(profile 'p'" in ours.message and len(ours.reused_steps) == 4
    assert_close(ours, expected)
