"""A picture is a repeat only if all that reaches the model and the sampler is the same."""

import json

import pytest
import torch
from comfy_extras.nodes_apg import APG
from comfy_extras.nodes_cfg import CFGNorm
from comfy_extras.nodes_slg import SkipLayerGuidanceDiT

from slipstream.harness.demo.sampling import random_text
from slipstream.nodes.measure_fidelity import MeasureFidelity
from support import patches
from support.models import sample
from support.speed_up import STEPS, VAE, report, sped_up, stored

pytestmark = pytest.mark.older_comfyui
REPEAT = "repeats an earlier picture"


def with_control(strength=1.0, seed=0):
    control = patches.FixedControl()
    control.set_cond_hint(patches.seeded(1, 3, 8, 8, seed=seed), strength)
    return {"positive": random_text(1, control=control)}


def with_two_controls(strength):
    first, second = (with_control(each)["positive"][0][1]["control"] for each in (strength, 1.0))
    return {"positive": random_text(1, control=second.set_previous_controlnet(first))}


def in_range(end):
    return {"positive": random_text(1) + random_text(3, start_percent=0.0, end_percent=end)}


def with_reference(seed):
    return {"positive": random_text(1, reference_latents=[patches.seeded(1, 16, 4, 4, seed=seed)])}


# Each gives a model and a job for two values of one thing.
CHANGES = {
    "guidance": lambda m, v: (m, {"positive": random_text(1, guidance=2 + 1.5 * v)}),
    "range": lambda m, v: (m, in_range(0.3 + 0.2 * v)),
    "reference": lambda m, v: (m, with_reference(v)),
    "pooled": lambda m, v: (
        m,
        {"positive": random_text(1, pooled_output=random_text(v)[0][0][0, :1])},
    ),
    "negative": lambda m, v: (m, {"negative": random_text(5 + v), "cfg": 2.0}),
    "hint": lambda m, v: (m, with_control(seed=v)),
    "control strength": lambda m, v: (m, with_control(0.5 + 0.02 * v)),
    "earlier control": lambda m, v: (m, with_two_controls(0.5 + v)),
    "LoRA strength": lambda m, v: (patches.lora(m, 0.1 + 0.02 * v), {}),
    "mask": lambda m, v: (m, {"noise_mask": torch.ones(1, 1, 8, 8).triu(v)}),
    "option": lambda m, v: (
        SkipLayerGuidanceDiT.execute(m, 0.1 + v / 10, 0, 1, "1", "0", 0)[0],
        {},
    ),
    "function": lambda m, v: (CFGNorm.execute(m, 1 - v / 10)[0], {"cfg": 2.0}),
    "patch with state": lambda m, v: (APG.execute(m, 1.0, 5.0 + v, 0.2)[0], {"cfg": 2.0}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_one_changed_thing_is_another_picture_and_both_repeat(settled, profiles, change):
    cases = [CHANGES[change](settled, value) for value in (0, 1)]
    first = [sample(sped_up(model), STEPS, **job) for model, job in cases]
    assert not any(REPEAT in each.message for each in first)
    plan = first[0].run["cache"]["carried_plan"]
    for (model, job), before in zip(cases, first, strict=True):
        assert REPEAT in (again := sample(sped_up(model, plan=plan), STEPS, **job)).message
        assert again.error(before) < 0.01 if "state" in change else again.equals(before)
    assert not list(profiles.glob("**/*.damaged"))


def test_another_machine_s_encoder_and_our_own_nodes_leave_it_a_repeat(settled):
    report(sped_up(settled))
    ((text, extras),) = random_text(1)
    nearly = [[text + 0.003 * patches.seeded(*text.shape, seed=9), extras]]
    assert REPEAT in report(sped_up(settled), positive=nearly)["message"]
    assert REPEAT in report(MeasureFidelity.execute(sped_up(settled), VAE)[0])["message"]


def test_a_stored_picture_that_does_not_fit_is_passed_over(settled, profiles):
    report(sped_up(settled))
    (path,), scores = profiles.glob("speed_up/*.json"), stored(settled).scores
    content = json.loads(path.read_bytes())
    content["pictures"][-1]["recipe"]["positions"] = [0, 99]
    path.write_text(json.dumps(content))
    found = report(sped_up(settled))
    assert found["used"] == "default" and not found["warning"] and stored(settled).scores == scores
