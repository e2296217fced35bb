"""A profile's file: its name, damage, and writers that fail or race."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import comfy.model_management
import pytest
import torch

from slipstream.harness.demo import sampling
from slipstream.nodes.auto_cache import ApplyAutoCache
from slipstream.runtime.methods import calibrations
from slipstream.runtime.methods.stores import profile_files
from slipstream.runtime.reporting import journal
from support import patches
from support.diffusers_twins import demo_model
from support.graphs import SAMPLES
from support.models import auto_cache, empty_latent, learn, learning, sample, shared_model


@pytest.fixture
def stored(profiles):
    learn(shared_model("wan"), 8, queues=1)
    return profiles / "p.json"


@pytest.mark.parametrize(
    "name",
    [
        "../up",
        "..",
        "a/b",
        "a\\b",
        "/tmp/x",
        "C:x",
        "NUL",
        "con.x",
        ".lock",
        "a\0",
        "x" * 61,
        "\ud800",
    ],
    ids=ascii,
)
def test_a_name_stays_inside_the_folder(profiles, name):
    for node in (learning, lambda model, name: auto_cache(model, 2, name)):
        with pytest.raises(ValueError, match="cannot be a profile's name"):
            node(shared_model("wan"), name)
    assert list(profiles.parent.iterdir()) == []


def test_the_file_is_small_and_named_as_typed(profiles):
    learn(shared_model("wan"), 30, "Wan 2.2 猫 & $(x)", queues=2)
    (path,) = (path for path in profiles.iterdir() if not path.name.startswith("."))
    assert path.name == "Wan 2.2 猫 & $(x).json"
    assert path.stat().st_size < 25_000
    assert calibrations.available() == ["none"]


def test_a_changed_file_makes_the_node_run_again(profiles):
    def fingerprints():
        return [ApplyAutoCache.fingerprint_inputs(profile=name) for name in ("p", None, "", "q")]

    seen = [fingerprints()]
    for queues in (1, 2):
        learn(shared_model("wan"), 6, queues=queues)
        seen.append(fingerprints())
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [3, 3, 1, 1]
    assert seen[-1] == fingerprints()


def changed(key, change):
    def damage(text):
        content = json.loads(text)
        entry = content["entries"][0]
        entry[key] = change(entry[key])
        return json.dumps(content)

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-2], "Expecting"),
        (lambda text: "", "Expecting value"),
        (lambda text: text.replace('"version":3', '"version":4'), "from a newer Slipstream"),
        (lambda _: (SAMPLES / "teacache_calibration_v1.json").read_text(), "a slipstream.teacache"),
        (changed("roots", lambda roots: [root[1:] for root in roots]), "not as long"),
        (changed("deviations", lambda values: [float("nan"), *values[1:]]), "finite"),
        (changed("deviations", lambda values: [-1.0, *values[1:]]), "negative square"),
        (changed("pictures", lambda _: 0), "pictures"),
        (changed("pictures", lambda _: 10**400), "pictures"),
        (changed("values", lambda values: [10**400] * len(values)), "values"),
        (lambda text: text.replace('"kind":"default"', '"kind":"shorter"'), "kind"),
        (changed("roots", lambda roots: [[0.0] * len(root) for root in roots]), "roots say"),
        (changed("roots", lambda roots: [[1.0] + [0.0] * len(r[1:]) for r in roots]), "roots say"),
    ],
)
def test_a_damaged_or_newer_file_is_an_error_and_is_left(stored, damage, cause):
    model = shared_model("wan")
    made_before = learning(model)
    stored.write_text(text := damage(stored.read_text()))
    for use in (
        lambda: learning(model),
        lambda: auto_cache(model, 2, "p"),
        lambda: sample(made_before),
    ):
        with pytest.raises(
            ValueError, match=f"p.json is not a profile .*{cause}.*left as it is"
        ) as it:
            use()
        assert ("delete it" in str(it.value)) == ("newer" not in cause)
    assert stored.read_text() == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_gives_the_same_picture(stored, encoding):
    expected = sample(auto_cache(shared_model("wan"), 2, "p"), 8)
    stored.write_text(
        json.dumps(json.loads(stored.read_bytes()), indent=2), encoding, newline="\r\n"
    )
    assert sample(auto_cache(shared_model("wan"), 2, "p"), 8).equals(expected)


def at_call(model, number, act):
    calls = []

    def wrapper(executor, *args, **kwargs):
        calls.append(1)
        output = executor(*args, **kwargs)
        return act(output) if len(calls) == number else output

    return patches.wrapped(model, wrapper)


def raising(error):
    def act(*_):
        raise error

    return act


@pytest.mark.parametrize("call", [4, 10], ids=["in the plain run", "in a fast run"])
def test_an_interrupt_or_nan_leaves_the_file(stored, call):
    model, before = shared_model("wan"), stored.read_bytes()
    interrupt = comfy.model_management.InterruptProcessingException
    with pytest.raises(interrupt):
        sample(learning(at_call(model, call, raising(interrupt()))), 8)
    sampling.sample(learning(at_call(model, call, lambda x: x * torch.nan)), empty_latent(model), 8)
    assert "NaN" in journal.current_runs()[-1]["learning"]["message"]
    assert stored.read_bytes() == before


def test_a_failure_after_the_plain_run_keeps_the_picture_and_the_file(stored, monkeypatch):
    model, before = shared_model("wan"), stored.read_bytes()
    out_of_memory = sample(learning(at_call(model, 10, raising(torch.OutOfMemoryError("full")))), 8)
    monkeypatch.setattr(os, "fsync", raising(OSError("No space left")))
    disk_full = sample(learning(model), 8)
    for result, cause in ((out_of_memory, "full"), (disk_full, "No space left")):
        assert result.equals(sample(model, 8))
        assert cause in result.run["learning"]["message"]
        assert result.run["learning"]["warning"]
    assert stored.read_bytes() == before
    assert not list(stored.parent.glob("*partial"))


def test_writers_at_the_same_time_lose_nothing(stored):
    """Each takes the lock through a handle of its own, as another server would."""
    entry = profile_files.read("p").entries[0].entry()

    def add(number):
        profile_files.update("p", lambda old: old.with_entry(replace(entry, runs=(str(number),))))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add, range(24)))
    (merged,) = profile_files.read("p").entries
    assert merged.pictures == len(set(merged.runs)) == 25


@pytest.mark.parametrize("name", ["profile_v1_with_trials", "profile_v2"])
def test_a_stored_profile_keeps_its_curve(profiles, name):
    profiles.mkdir()
    shutil.copy(SAMPLES / f"{name}.json", profiles / "p.json")
    scores = profile_files.read("p").scores
    assert {score.kind for score in scores} == {"profile", "default"} and len(scores) >= 8
    report = sample(learning(demo_model("flux")), 16, latent=torch.zeros(1, 16, 12, 12)).run[
        "learning"
    ]
    curve = [point["tenth_percentile"] for point in report["expected"]]
    assert report["pictures"] == 5 and curve == sorted(curve, reverse=True) and len(curve) >= 4


def test_version_1_still_opens_and_can_be_added_to(profiles):
    profiles.mkdir()
    shutil.copy(SAMPLES / "profile_v1.json", profiles / "p.json")
    model, job = demo_model("flux"), {"latent": torch.zeros(2, 16, 12, 12)}
    plain, fast = sample(model, 8, **job), sample(auto_cache(model, 2, "p"), 8, **job)
    assert "learned from 8 pictures" in fast.message
    assert fast.error(plain) < 0.5 * sample(model, 4, **job).error(plain)
    assert sample(learning(model), 8, **job).run["learning"]["pictures"] == 10


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_learning_writes_through_a_link(stored, tmp_path, link):
    shared = stored.rename(tmp_path / "shared.json")
    with suppress(OSError):
        link(shared, stored)
    if not stored.exists():
        pytest.skip("This system, or this user, cannot make such a link.")
    assert sample(learning(shared_model("wan")), 8).run["learning"]["pictures"] == 2
    assert (
        stored.samefile(shared) and json.loads(shared.read_bytes())["entries"][0]["pictures"] == 2
    )


def test_a_profile_that_another_program_has_open_is_still_added_to(stored, monkeypatch):
    if os.name != "nt":  # There the refusal is real.
        monkeypatch.setattr("pathlib.Path.replace", raising(PermissionError("Access is denied")))
    with stored.open("rb"):
        assert sample(learning(shared_model("wan")), 8).run["learning"]["learned"]
    assert profile_files.read("p").entries[0].pictures == 2
