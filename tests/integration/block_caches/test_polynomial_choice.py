"""`auto` on networks of the real models' sizes, whose weights stay on the meta device."""

import pytest
import torch

from slipstream.harness.demo.architectures import flux, wan
from slipstream.harness.demo.sampling import random_text
from slipstream.runtime.models.families.flux import Flux
from slipstream.runtime.models.families.wan import Wan
from slipstream.runtime.models.family import ModelInputs
from support import patches
from support.models import sample, shared_model, teacache

pytestmark = pytest.mark.older_comfyui
I2V = {"in_dim": 36, "model_type": "i2v"}


def inputs(latent=(60, 104), keywords=(), whole=True, file=""):
    return ModelInputs((1, 16, *latent), frozenset(keywords), whole, file)


@pytest.mark.parametrize(
    ("changes", "job", "expected"),
    [
        ({}, inputs(), "flux"),
        ({}, inputs(keywords=["ref_latents"]), "flux-kontext"),
        ({"in_channels": 96}, inputs(), None),
        ({"guidance_embed": False}, inputs(), None),
    ],
    ids=["dev", "kontext", "fill", "schnell"],
)
def test_flux(changes, job, expected):
    with torch.device("meta"):
        assert Flux(flux(3072, 19, 38, **changes)).published_polynomial(job) == expected


@pytest.mark.parametrize(
    ("size", "changes", "job", "expected"),
    [
        ((1536, 30), {}, inputs(), "wan2.1_t2v_1.3B_ret_mode"),
        ((5120, 40), {}, inputs(file="wan2.1_t2v_14B_fp8.safetensors"), "wan2.1_t2v_14B_ret_mode"),
        ((5120, 40), {}, inputs(whole=False), None),
        ((5120, 40), {}, inputs(file="wan2.2_t2v_low_noise_14B_fp16.safetensors"), None),
        ((5120, 40), I2V, inputs(), "wan2.1_i2v_480p_14B_ret_mode"),
        ((5120, 40), I2V, inputs(latent=(90, 160)), "wan2.1_i2v_720p_14B_ret_mode"),
        ((5120, 40), I2V, inputs(file="wan2.1_i2v_720p_14B.sft"), "wan2.1_i2v_720p_14B_ret_mode"),
        ((5120, 40), I2V, inputs((90, 160), file="I2V-14B-480P"), "wan2.1_i2v_480p_14B_ret_mode"),
        ((5120, 40), I2V | {"flf_pos_embed_token_number": 514}, inputs(), None),
        ((5120, 40), {"in_dim": 36}, inputs(), None),
        ((3072, 30), {"in_dim": 48, "out_dim": 48}, inputs(), None),
        ((1536, 30), {"vace_layers": 15, "vace_in_dim": 96}, inputs(), None),
    ],
)
def test_wan(size, changes, job, expected):
    with torch.device("meta"):
        assert Wan(wan(*size, **changes)).published_polynomial(job) == expected


@pytest.mark.parametrize(
    ("settings", "outside"),
    [
        ({"model_type": "flux"}, [1, 2, 3]),  # which becomes Kontext's
        ({"model_type": "flux", "start_percent": 0.1}, [1]),
        ({"model_type": "flux-kontext"}, []),
    ],
)
def test_a_polynomial_that_we_choose_brings_its_published_window(settings, outside):
    positive = random_text(1, reference_latents=[patches.seeded(1, 16, 8, 8)])
    calls = sample(teacache(shared_model("flux"), **settings), 20, positive=positive).calls
    assert [
        step for step, call in enumerate(calls) if call["reason"] == "outside_window"
    ] == outside
