"""Calls with different conditioning never share a residual."""

import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_context_windows import ContextWindowsManualNode
from comfy_extras.nodes_slg import SkipLayerGuidanceDiT

from slipstream.harness.demo.sampling import random_text
from support import patches
from support.models import empty_latent, sample

pytestmark = pytest.mark.older_comfyui
STEPS = 8


def batched_until(model, step):
    """As when memory runs short: cond and uncond go through the model apart from `step` on."""

    def split(executor, inner, conds, x, sigma, options):
        if sigma[0] > options["transformer_options"]["sample_sigmas"][step]:
            return executor(inner, conds, x, sigma, options)
        cond = executor(inner, [conds[0], None], x, sigma, options)[0]
        return [cond, executor(inner, [None, conds[1]], x, sigma, options)[1]]

    return patches.wrapped(model, split, WrappersMP.CALC_COND_BATCH)


def skip_layer_guidance(model):
    return SkipLayerGuidanceDiT.execute(model, 2.0, 0.0, 1.0, double_layers="1")[0]


def context_windows(model, schedule="standard_static"):
    settings = {"context_length": 3, "context_overlap": 1, "context_schedule": schedule}
    defaults = ContextWindowsManualNode.INPUT_TYPES()["required"]
    defaults = {name: spec[1].get("default") for name, spec in defaults.items() if name != "model"}
    return ContextWindowsManualNode.execute(model, **defaults | settings | {"dim": 2})[0]


def halves():
    areas = [("percentage", 1.0, 0.5, 0.0, left) for left in (0.0, 0.5)]
    return [random_text(i + 3, area=area, strength=1.0)[0] for i, area in enumerate(areas)]


def unchanged(model):
    return model


CASES = {
    "prompts of 7 and 11 tokens": (
        "wan",
        unchanged,
        {"positive": random_text(1, 7), "negative": random_text(2, 11)},
        2,
    ),
    "batch of 2": ("wan", unchanged, {"latent": torch.zeros(2, 16, 2, 8, 8)}, 1),
    "batching that changes": ("wan", lambda model: batched_until(model, 3), {}, 3),
    "skip-layer guidance": ("wan", skip_layer_guidance, {}, 2),
    "areas": ("flux", unchanged, {"positive": halves()}, 2),
    "context windows": ("wan", context_windows, {"latent": torch.zeros(1, 16, 7, 8, 8)}, 3),
}


@pytest.mark.thorough(dtype=torch.bfloat16)  # Which call continues which is the same in any type.
@pytest.mark.parametrize("case", CASES)
def test_error_is_of_the_batched_runs_kind(cached, dtype, case, request):
    kind, patch, job, streams = CASES[case]
    model = request.getfixturevalue(kind)
    batched = sample(cached(model), STEPS, cfg=4).error(sample(model, STEPS, cfg=4))
    result = sample(cached(patch(model)), STEPS, cfg=4, **job)
    assert result.reused_steps
    assert len({call["stream"] for call in result.calls}) == streams
    assert result.run["blocks_run"] == result.blocks
    assert result.error(sample(patch(model), STEPS, cfg=4, **job)) < 2 * batched


def test_apart_equals_batched(cached, wan, dtype):
    apart = sample(cached(batched_until(wan, 0)), STEPS, cfg=4)
    together = sample(cached(wan), STEPS, cfg=4)
    assert {call["conditioning"] for call in apart.calls} == {"cond", "uncond"}
    assert apart.reused_steps == together.reused_steps != []
    assert apart.error(together) < (1e-5 if dtype is torch.float32 else 1e-2)


def test_a_stream_that_misses_a_step_starts_afresh(cached, wan):
    def sometimes_uncond(executor, inner, conds, x, sigma, options):
        paused = sigma[0] == options["transformer_options"]["sample_sigmas"][3]
        return executor(inner, [conds[0], None] if paused else conds, x, sigma, options)

    patched = cached(patches.wrapped(wan, sometimes_uncond, WrappersMP.CALC_COND_BATCH))
    steps = sample(patched, STEPS, empty_latent(wan), cfg=4).run["steps"]
    assert steps[2]["state"] == "reused"
    assert [step["calls"][0]["reason"] for step in steps[3:5]] == ["no_history"] * 2
