"""Workers give what one process gives, within 1e-4 in fp32."""

import inspect

import folder_paths
import nodes
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_model_advanced import ModelSamplingSD3
from diffusers.models import attention_dispatch

from slipstream.harness.benchmarks.sampling import random_text
from slipstream.runtime.models.families.wan import Wan
from slipstream.runtime.models.registry import FAMILIES
from slipstream.runtime.models.shard_plan import PerToken, ShardPlan
from support import patches
from support.models import auto_cache, cache_dit, empty_latent, learning, sample, teacache
from support.parallel import alone, assert_close, spread, workers_of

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
    ours, expected = job(spread(kind, **options), extras), job(alone(kind), extras)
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
    assert_close(ours, job(alone(kind), extras, 2))
    assert ours.run["parallel"]["layout"] == layout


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
    assert_close(job(cache_dit(spread("flux")), **size), job(cache_dit(alone("flux")), **size))


def test_an_attention_mask():
    mask = {"attention_mask": patches.seeded(1, 32, 32) * 3, "attention_mask_img_shape": (5, 5)}
    expected = job(alone("flux"), mask)
    assert not expected.equals(job(alone("flux")))
    assert_close(job(spread("flux", layout="ulysses"), mask), expected)
    with pytest.raises(ValueError, match="attention mask under Ring"):
        job(spread("flux", layout="ring"), mask)


@pytest.mark.parametrize("kind", ["flux", "wan"])
def test_a_lora_added_changed_and_removed(kind):
    ours, theirs = spread(kind), alone(kind)
    plain = job(ours)
    for strength in (1.0, 0.3):
        with_lora = job(patches.lora(ours, strength))
        assert with_lora.error(plain) > 1e-4
        assert_close(with_lora, job(patches.lora(theirs, strength)))
    assert job(ours).equals(plain)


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
    assert_close(ours, expected, 1e-3)


def test_both_experts_share_one_pool():
    def two_stages(high, low):
        first = job(cache_dit(high), IMAGE, 8, last_step=4)
        options = {"start_step": 4, "disable_noise": True, "positive": random_text(1, **IMAGE)}
        return sample(cache_dit(low), 8, first.latent, **options)

    before = workers_of()
    ours = two_stages(spread("wan22_i2v", seed=1), spread("wan22_i2v", seed=2))
    assert ours.reused_steps
    assert_close(ours, two_stages(alone("wan22_i2v", seed=1), alone("wan22_i2v", seed=2)))
    assert set(workers_of()) <= set(before)


@pytest.mark.parametrize(
    "name", ["TemplatedRingAnythingAttention", "TemplatedUlyssesAnythingAttention"]
)
def test_diffusers_unexported_signatures(name):
    parameters = list(inspect.signature(getattr(attention_dispatch, name).forward).parameters)
    expected = "ctx query key value attn_mask dropout_p is_causal scale enable_gqa return_lse"
    assert parameters[:13] == [*expected.split(), "forward_op", "backward_op", "_parallel_config"]


@pytest.mark.parametrize("attention", [("blocks.*.self_attn",), ()], ids=["right", "wrong"])
def test_a_new_shard_plan_is_only_data(attention):
    class Toy(Wan):
        shard_plan = ShardPlan(
            "Toy", ("img",), {"blocks.*": {"freqs": PerToken()}}, attention, "head"
        )

    FAMILIES.insert(0, Toy)
    try:
        error = job(cache_dit(spread("wan"))).error(job(cache_dit(alone("wan"))))
    finally:
        FAMILIES.remove(Toy)
    assert (error < 1e-5) == bool(attention)


@pytest.mark.parametrize("cfg_parallel", [False, True])
def test_a_profile_is_learned_and_applied(cfg_parallel, tmp_path, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "slipstream", ([str(tmp_path)], set()))
    model = spread("wan", cfg_parallel=cfg_parallel)
    assert job(learning(model), steps=8, seed=1).equals(job(model, steps=8, seed=1))
    ours, expected = (job(auto_cache(m, 2, "p"), steps=8) for m in (model, alone("wan")))
    assert ours.reused_steps == expected.reused_steps
    assert "(profile 'p'" in ours.message and len(ours.reused_steps) == 4
    assert_close(ours, expected, 1e-3)
