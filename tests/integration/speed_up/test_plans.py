"""The plan input: it repeats pictures, carries what was learned, and pins."""

import json
import shutil

import pytest

from slipstream.harness.benchmarks.fidelity.subjects import subject
from slipstream.runtime.options import CARRIED, PINNED
from support.graphs import SAMPLES
from support.models import empty_latent, sample, shared_model
from support.speed_up import (
    STEPS,
    cost,
    decibels,
    demo_job,
    packed,
    report,
    sped_up,
    stored,
    unpacked,
)

pytestmark = pytest.mark.older_comfyui


@pytest.mark.parametrize("form", ["plan", "carried_plan"])
def test_a_plan_gives_its_own_picture_and_is_fast_at_once(profiles, form):
    model = shared_model("flux")
    for seed in range(3):  # The first two are checked.
        first = sample(sped_up(model), STEPS, seed=seed)
        plan, later = first.run["cache"][form], first.run["cache"]["later_evaluations"]
        kept = profiles.rename(profiles.with_name("kept"))
        assert sample(sped_up(model, plan=plan), STEPS, seed=seed).equals(first)
        other = report(sped_up(model, plan=plan), seed=50)
        assert other["extra_evaluations"] == 0 and later < STEPS / 2
        assert other["evaluations"] == pytest.approx(later, abs=form == "carried_plan")
        assert profiles.exists() == (form == "carried_plan") and len(plan) < 2000
        shutil.rmtree(profiles, ignore_errors=True)
        kept.rename(profiles)


def test_a_plan_that_arrives_adapts_and_its_scores_are_not_stored(settled, profiles):
    plan = report(sped_up(settled))["carried_plan"]
    shutil.rmtree(profiles)
    other = report(sped_up(settled, plan=plan), 26, latent=empty_latent(settled, side=16))
    assert cost(other) < 0.6 and other["plan_fits"] is False and not stored(settled).scores


def test_scores_that_are_too_hopeful_give_way_to_the_first_own_check(settled, profiles):
    content = unpacked(report(sped_up(settled, 45))["carried_plan"])
    score = content["parts"][0]["scores"][0] | {"evaluations": 3, "decibels": [60]}
    content["parts"][0]["scores"] = [score | {"picture": str(i)} for i in range(24)]
    shutil.rmtree(profiles)
    model = sped_up(settled, 45, packed(content, CARRIED))
    made = [sample(model, STEPS, seed=seed) for seed in range(1, 9)]
    found = [decibels(sample(settled, STEPS, seed=i), each) for i, each in enumerate(made, 1)]
    assert found[0] < 45 < min(found[3:])


def test_a_carried_plan_gives_way_when_a_second_sampler_needs_room(settled, monkeypatch):
    alone = report(sped_up(settled, 30))
    monkeypatch.setattr(
        "slipstream.runtime.methods.speed_up.method._samplers_in_chain", lambda _: 30
    )
    assert report(sped_up(settled, 30, alone["carried_plan"]))["evaluations"] > alone["evaluations"]


def test_a_pin_that_does_not_fit_is_an_error_that_names_both_values(settled):
    pin = report(sped_up(settled))["plan"]
    for model, job, cause in (
        (sped_up(settled, 30, pin), {}, "a fidelity of 25, and this is 30"),
        (sped_up(settled, 25, pin), {"steps": 21}, "at 20 steps, and this is 21"),
        (sped_up(settled, 25, pin), {"cfg": 3.0}, "at cfg 1.0, and this is 3.0"),
        (sped_up(settled, 25, pin), {"denoise": 0.5}, "from 100% noise, .* denoise .* 76%"),
        (sped_up(settled, 25, pin), {"sampler": "lms"}, "with euler, and this is lms"),
        (sped_up(shared_model("flux", seed=1), 25, pin), {}, "another model"),
    ):
        with pytest.raises(ValueError, match=f"pinned plan does not fit.*{cause}"):
            report(model, **job)


def test_a_plan_is_checked_as_untrusted_data(settled):
    pin = report(sped_up(settled))["plan"]

    def changed(**fields):
        content = unpacked(pin)
        content["parts"][0]["pins"][0] |= fields
        return packed(content)

    def with_part(**fields):
        return packed(unpacked(pin) | {"parts": [unpacked(pin)["parts"][0] | fields]})

    score = unpacked(pin)["parts"][0]["scores"][0]
    assert sped_up(settled, plan=f" {pin[:70]}\r\n{pin[70:]}\n")
    for plan, cause in (
        ("<script>", "starts with neither"),
        (pin[:-200], "cut short"),
        (packed(b" " * 2 * 10**7), "too large"),
        (packed(unpacked(pin) | {"version": 4}), "newer Slipstream"),
        (with_part(scores=[score] * 129), "at most 128"),
        (with_part(scores=[score | {"decibels": [30] * 64}]), "at most 4"),
        (changed(target=float("nan")), "target"),
    ):
        with pytest.raises(ValueError, match=f"cannot read its plan input .*{cause}"):
            sped_up(settled, plan=plan)
    for recipe, cause in (
        ({"kind": "default", "evaluations": 99}, "not those of a faster run"),
        ({"kind": "default", "evaluations": 2, "positions": [1, 40]}, "of another run"),
        ({"kind": "profile", "evaluations": 9}, "no profile"),
    ):
        with pytest.raises(ValueError, match=f"cannot follow its plan.*{cause}"):
            report(sped_up(settled, plan=changed(recipe=recipe)), seed=5)


def test_a_pin_holds_the_positions_that_it_computes(settled):
    content = unpacked(report(sped_up(settled))["plan"])
    recipe = content["parts"][0]["pins"][0]["recipe"]
    assert len(recipe["positions"]) == recipe["evaluations"]
    recipe |= {"evaluations": 5, "positions": [0, 4, 9, 14, 19]}
    made = sample(sped_up(settled, plan=packed(content)), STEPS, seed=5)
    assert sorted(set(range(STEPS)) - set(made.reused_steps)) == recipe["positions"]


@pytest.mark.parametrize("prefix", [PINNED, CARRIED])
def test_a_plan_of_version_1_keeps_its_pictures(prefix):
    """Version 0.2.0 made these. One is a hard picture, which took an evaluation more."""
    old = json.loads((SAMPLES / "plan_v1_pictures.json").read_bytes())
    plan = old["plan"].replace(PINNED, prefix)
    for each in old["pictures"]:
        model = sped_up(subject("demo-flux").model, old["fidelity"], plan)
        result = sample(model, 16, seed=each["seed"], **demo_job(each["prompt"]))
        assert result.run["cache"]["evaluations"] == each["evaluations"]
        assert result.latent.flatten()[::144].tolist() == pytest.approx(each["values"], abs=2e-3)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_version_of_the_store_and_of_a_plan_opens(profiles, version):
    model, job = subject("demo-flux").model, demo_job("purple box water left")
    pinned = sample(sped_up(model, 25, (SAMPLES / f"plan_v{version}.txt").read_text()), 16, **job)
    (profiles / "speed_up").mkdir(parents=True)
    shutil.copy(SAMPLES / f"speed_up_v{version}.json", profiles / "speed_up")
    kept = sample(sped_up(model), 16, **job)
    assert (pinned.run["cache"]["state"], kept.run["cache"]["state"]) == ("pinned", "settled")
    assert pinned.reused_steps and kept.reused_steps
    assert decibels(sample(model, 16, **job), pinned) > 25


@pytest.mark.parametrize("source", ["plan", "store"])
def test_a_picture_of_version_2_repeats_or_comes_nearer_to_the_plain_one(profiles, source):
    """Version 0.3.0 made these, by a half run, by the plain run and by a profile."""
    old = json.loads((SAMPLES / "pictures_v2.json").read_bytes())
    model, job = subject("demo-flux").model, demo_job(old["prompt"])
    if source == "store":
        (profiles / "speed_up").mkdir(parents=True)
        (profiles / "speed_up" / f"{'0' * 16}.json").write_text(json.dumps(old["store"]))
    for each in old["pictures"]:
        plan = each["plan"] if source == "plan" else ""
        made = sample(sped_up(model, 25, plan), STEPS, seed=each["seed"], **job)
        if each["used"] == "profile":
            assert made.latent.flatten()[::144].tolist() == pytest.approx(each["values"], abs=2e-3)
        else:
            assert made.equals(sample(model, STEPS, seed=each["seed"], **job))
