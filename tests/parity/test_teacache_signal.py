"""The distance that our node reports, against the same signal taken from diffusers' modules."""

from itertools import pairwise

import comfy.sample
import numpy as np
import pytest
import torch

from slipstream.cache_backends.coefficients import POLYNOMIALS
from support import diffusers_twins as twins
from support.models import empty_latent, sample, teacache

# Steps small enough for the signal to lie in the polynomial's range.
CASES = {
    "flux": ("flux", lambda network: network.transformer_blocks[0].norm1, 0, 0.01),
    "wan2.1_t2v_1.3B": ("wan", lambda network: network.condition_embedder, 0, 0.001),
    "wan2.1_i2v_480p_14B_ret_mode": ("wan", lambda network: network.condition_embedder, 1, 0.0002),
}


@pytest.mark.parametrize("name", CASES)
def test_signal_equals_diffusers(name):
    family, module, output, stride = CASES[name]
    model, network, signals = twins.demo_model(family), twins.twin(family), []
    sigmas = 1 - stride * torch.arange(7.0)
    module(network).register_forward_hook(lambda _, __, result: signals.append(result[output]))
    twins.euler(network, comfy.sample.prepare_noise(empty_latent(model), 0), sigmas)
    changes = [(b - a).abs().mean() / a.abs().mean() for a, b in pairwise(signals)]
    expected = np.polyval(POLYNOMIALS[name].coefficients, np.array(changes))

    patched = teacache(model, 1e-9, model_type=name)  # always computes, so nothing accumulates
    ours = sample(patched, 6, positive=twins.conditioning(twins.PROMPT), sigmas=sigmas)
    assert [call["distance"] for call in ours.calls[1:]] == pytest.approx(expected, rel=2e-3)
