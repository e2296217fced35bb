"""Models that no family knows: cached where that is safe, and refused by name where it is not."""

import pytest
import torch

from support import patches
from support.models import cache_dit, sample
from support.zoo import QWEN, TEXT, WAN, built, job_for, randomised, specimen_model

pytestmark = pytest.mark.older_comfyui


def as_a_later_release(config, network):
    model = built(config, network)
    known = type(model.diffusion_model)
    model.diffusion_model.__class__ = type("NextYearsModel", (known,), {})
    return randomised(model)


@pytest.mark.parametrize(
    ("name", "config", "network"),
    [("Wan 2.1 and 2.2 T2V, I2V, 5B", "WAN21_T2V", WAN), ("Qwen-Image", "QwenImage", QWEN)],
    ids=["one stream", "two streams, returned text first"],
)
def test_an_unknown_class_gets_the_known_familys_result(name, config, network):
    unknown = as_a_later_release(config, network)
    ours, known = (
        sample(cache_dit(model, 1.0, Bn=1), 8, **job_for(name), cfg=3)
        for model in (unknown, specimen_model(name))
    )
    assert ours.equals(known)
    assert ours.blocks == ours.run["blocks_run"] == known.blocks < 32
    assert "not a known one; the cache works on the 4 blocks in" in ours.message


def test_a_model_that_reads_its_inner_blocks_is_refused_in_the_first_call(cached):
    features = []

    def collect(args, extra):
        results = extra["original_block"](args)
        features.append(results["img"].clone())
        return results

    def add_to_the_end(args, extra):
        return {"img": extra["original_block"](args)["img"] + features.pop()}

    model = as_a_later_release("WAN21_T2V", WAN)
    model.set_model_patch_replace(collect, "dit", "double_block", 1)
    model.set_model_patch_replace(add_to_the_end, "dit", "double_block", 3)
    steps = []
    with pytest.raises(ValueError, match=r"\(WAN21_T2V\): it reads what its inner.*Auto Cache"):
        sample(cached(model), callback=steps.append)
    assert not steps


def test_long_skip_connections_are_refused(cached):
    network = {"hidden_size": 128, "depth": 8, "num_heads": 2, "mlp_ratio": 2.0}
    network |= {
        "text_states_dim": TEXT,
        "text_states_dim_t5": TEXT,
        "text_len": 8,
        "text_len_t5": 8,
    }
    model = built("HunyuanDiT", network | {"size_cond": False, "use_style_cond": False})
    mask = torch.ones(1, 8)
    extras = {"attention_mask": mask, "attention_mask_mt5xl": mask}
    text = [
        [patches.seeded(1, 8, TEXT), extras | {"conditioning_mt5xl": patches.seeded(1, 8, TEXT)}]
    ]
    with pytest.raises(ValueError, match=r"\(HunyuanDiT\): it has long skip connections"):
        sample(cached(randomised(model)), positive=text, negative=text)


def test_causal_wan_is_refused_in_the_node(cached):
    with pytest.raises(ValueError, match=r"\(WAN21_CausalAR_T2V\): its blocks fill a cache"):
        cached(randomised(built("WAN21_CausalAR_T2V", WAN)))


def test_another_node_that_leaves_out_the_last_block_is_an_error(cached):
    model = as_a_later_release("WAN21_T2V", WAN)
    calls = []

    def leave_out_later(args, extra):
        calls.append(1)
        return extra["original_block"](args) if len(calls) < 5 else args

    model.set_model_patch_replace(leave_out_later, "dit", "double_block", 3)
    with pytest.raises(RuntimeError, match="leaves out blocks"):
        sample(cached(model))
