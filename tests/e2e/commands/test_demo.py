"""The demo's pictures and figures. Its wall-clock targets are for the demo itself to show."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from PIL import Image

from slipstream.harness.cli import run_command
from slipstream.harness.commands import demo
from slipstream.harness.demo import scenes
from slipstream.harness.demo.comparison import REAL_CASES, TINY_CASES, compare_case, table
from slipstream.harness.demo.picture import side_by_side
from slipstream.harness.demo.standins import words
from slipstream.harness.demo.swap import MODELS
from slipstream.harness.host import PACK_ROOT
from support.graphs import empty_store


@pytest.fixture(scope="module")
def comparisons(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return {c.name: compare_case(server.client, c, folder / c.name, 1) for c in TINY_CASES}


def nearest(pixels, names):
    return torch.cdist(pixels.reshape(-1, 3), torch.tensor([scenes.RGB[n] for n in names])).argmin(
        1
    )


def described(frame):
    """The colour, shape and ground of a picture, and where its shape is."""
    picture, names = torch.tensor(frame) / 255, list(scenes.RGB)
    labels = nearest(picture, names).view(picture.shape[:2])
    counts = labels.flatten().bincount(minlength=len(names))
    colour, ground = (
        max(kind, key=lambda n: counts[names.index(n)]) for kind in (words.COLOURS, words.GROUNDS)
    )
    mask = nearest(picture, (ground, colour)).view(labels.shape).bool()
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, len(mask))] * 2, indexing="ij")
    centre = (x[mask].mean(), y[mask].mean())

    def overlap(shape):
        outlines = (
            scenes.outline(shape, x - centre[0], y - centre[1], r) for r in (0.5, 0.53, 0.56)
        )
        return max(((o < 0) & mask).sum() / ((o < 0) | mask).sum() for o in outlines)

    return {colour, max(words.SHAPES, key=overlap), ground}, torch.stack(centre)


@pytest.mark.parametrize("name", [case.name for case in TINY_CASES])
def test_pictures_follow_their_prompts(comparisons, name):
    comparison = comparisons[name]
    asked = {
        words.VOCABULARY[token.argmax()] for token in words.embed(comparison.text) if token.any()
    }
    motions = asked & set(words.MOTIONS)
    for side in (comparison.uncached, comparison.cached):
        # A video's other frames are blends of these.
        seen, places = zip(
            *map(described, side.frames[:9:4] if motions else side.frames), strict=True
        )
        assert all(found >= asked & {*words.COLOURS, *words.GROUNDS} for found in seen)
        assert np.mean([found == asked - motions for found in seen]) >= 0.75
        for motion in motions:
            assert (places[-1] - places[0]) @ torch.tensor(scenes.HEADINGS[motion]).float() > 0.2


@pytest.mark.parametrize(("name", "least"), [("flux_cache_dit", 2.4), ("wan_teacache", 1.7)])
def test_the_headline_workflows_save_enough_work_at_25_db(comparisons, name, least):
    comparison = comparisons[name]
    assert comparison.uncached.run["blocks_run"] / comparison.cached.run["blocks_run"] >= least
    assert 25 <= comparison.psnr(comparison.cached) < np.inf


def test_the_table_and_the_picture(comparisons):
    flux = comparisons["flux_cache_dit"]
    text = table([flux], 1)
    assert f"{flux.speedup:.2f}x" in text
    assert f"{flux.cached.run['blocks_run']} of 336" in text
    assert f"| {flux.psnr(flux.fewer_steps):.1f} / " in text
    assert 0 <= flux.fewer_steps.work - flux.cached.work < 12
    assert "rdt=0.6" in text
    picture = np.asarray(side_by_side([flux]))
    for left, side in ((16, flux.uncached), (512, flux.cached), (1008, flux.fewer_steps)):
        assert (
            picture[60:220, left : left + 160] == Image.fromarray(side.frames[0]).resize((160, 160))
        ).all()


@pytest.mark.usefixtures("pretrained")
@pytest.mark.parametrize(
    ("fidelity", "steps", "queues"),
    [(20, 18, 2), pytest.param(25, 28, 6, marks=pytest.mark.thorough)],
)
def test_speed_up_learns_the_real_weights_and_beats_its_rivals(
    server, tmp_path, fidelity, steps, queues
):
    """The second case is the demo's own."""
    empty_store(server)
    small = (
        "EmptySD3LatentImage.batch_size=1",
        f"KSampler.steps={steps}",
        f"SlipstreamSpeedUp.fidelity={fidelity}",
    )
    real = compare_case(
        server.client, replace(REAL_CASES[0], overrides=small, queues=queues), tmp_path, 1
    )
    assert [queue.report["state"] for queue in real.first[:2]] == ["learning"] * 2
    assert real.uncached.frames.shape == (1, 128, 128, 3)
    assert real.uncached.work > real.easycache.work >= real.fewer_steps.work == real.cached.work
    assert real.psnr(real.cached) > max(map(real.psnr, (real.fewer_steps, real.easycache))) + 5
    assert "google/ddpm-cifar10-32 (Ho, Jain" in table([real], 1)


@pytest.mark.usefixtures("pretrained")
def test_run_takes_the_real_weights_for_a_picture_workflow_only(run_json):
    small = ["--set", "KSampler.steps=3", "--set", "EmptySD3LatentImage.batch_size=1"]
    workflows = PACK_ROOT / "workflows"
    code, result = run_json(workflows / "flux_auto_cache.json", "--pretrained", "eps", *small)
    assert (code, result["runs"][0]["steps"][0]["sigma"]) == (0, pytest.approx(157.4, abs=0.1))
    code, result = run_json(workflows / "wan_auto_cache.json", "--pretrained", "eps")
    assert (code, "cannot stand in for Wan" in result["error"]) == (1, True)


def test_offline_the_command_goes_on_with_the_tiny_models(server, monkeypatch, capsys, tmp_path):
    case = replace(
        TINY_CASES[0], overrides=("KSampler.steps=6", "EmptySD3LatentImage.batch_size=1")
    )
    monkeypatch.setattr(demo, "TINY_CASES", [case])
    monkeypatch.setattr(demo, "running_server", lambda *_: nullcontext(server))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    assert run_command(["demo", "--rounds", "1", "--output", str(tmp_path / "demo")]) == 0
    printed = capsys.readouterr().out
    assert "Could not download the real weights" in printed
    assert case.name in printed
    assert (tmp_path / "demo" / "side_by_side.png").is_file()
    sides = (str(tmp_path / "demo" / case.name / side) for side in ("uncached-1", "cached-1"))
    assert run_command(["compare", *sides, "--require-skips"]) == 0


def test_the_weights_stay_small():
    assert 0 < sum(path.stat().st_size for path in MODELS.iterdir()) <= 14_000_000
