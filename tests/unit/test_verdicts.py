"""What `compare` and `tune` conclude, from files and scores made for the purpose."""

import json
import re
import tracemalloc
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from slipstream.harness.cli import run_command
from slipstream.harness.commands.compare import judge
from slipstream.harness.compare.comparison import Comparison, Gates
from slipstream.harness.compare.results import joined, read_result
from slipstream.harness.graphs.values import reseeded
from slipstream.harness.tune.findings import fastest
from slipstream.harness.tune.sweep import Score
from slipstream.harness.tune.variants import FEWER, Variant, applied
from support.graphs import SAMPLES


def stored_run(folder, file=None, change=lambda stored: None):
    stored = json.loads((SAMPLES / "run_v1.json").read_bytes())
    stored["outputs"] = [{"node": "1", "file": file}] if file else []
    change(stored)
    folder.mkdir(exist_ok=True)
    (folder / "run.json").write_text(json.dumps(stored))
    return str(folder)


def write_media(path, frames=0, hiss=None):
    with av.open(str(path), "w") as media:
        video = media.add_stream("ffv1", 16, width=96, height=64) if frames else None
        if hiss is not None:
            wave = 0.1 * np.sin(np.arange(8000) / 9) + hiss * np.random.default_rng(0).normal(
                size=8000
            )
            sound = av.AudioFrame.from_ndarray((wave[None] * 2**15).astype("int16"), layout="mono")
            sound.sample_rate = 8000
            audio = media.add_stream("flac", 8000, layout="mono")
            sound.pts = 0
            media.mux(audio.encode(sound) + audio.encode())
        for index in range(frames):
            pixels = np.random.default_rng(index).integers(0, 255, (64, 96, 3), dtype="uint8")
            media.mux(video.encode(av.VideoFrame.from_ndarray(pixels)))
        if video:
            media.mux(video.encode())


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda s: s["stages_ms"].update(denoising=float("nan")), "stages_ms.denoising: Input"),
        (lambda s: s["runs"][0].update(total_ms=-1), "runs.0.total_ms"),
        (lambda s: s["runs"][0].pop("device"), "runs.0.device: Field required"),
        (lambda s: s["runs"][0]["cache"].pop("message"), "runs.0.cache.message"),
        (lambda s: s.update(format="slipstream.teacache"), "it is a slipstream.teacache"),
    ],
)
def test_a_damaged_result_is_named_and_passes_no_gate(tmp_path, capsys, change, said):
    sides = stored_run(tmp_path / "base"), stored_run(tmp_path / "new", change=change)
    assert run_command(["compare", *sides, "--min-speedup", "100"]) == 1
    assert said in capsys.readouterr().err


def test_a_nan_distance_that_an_earlier_release_stored_still_opens(tmp_path):
    def change(stored):
        stored["runs"][0]["steps"][0]["calls"][0]["distance"] = float("nan")

    assert run_command(["compare", *[stored_run(tmp_path, change=change)] * 2]) == 0


@pytest.mark.parametrize(("name", "frames"), [("sound.flac", 0), ("video.mkv", 3)])
def test_sound_is_measured_alone_and_in_a_video(tmp_path, capsys, name, frames):
    sides = [stored_run(tmp_path / side, name) for side in ("base", "new")]
    write_media(tmp_path / "base" / name, frames, hiss=0)
    write_media(tmp_path / "new" / name, frames, hiss=0.01)  # a tenth of the peak, so 20 dB
    assert run_command(["compare", *sides, "--min-psnr", "19.5"]) == 0
    assert run_command(["compare", *sides, "--min-psnr", "20.5"]) == 1
    assert "sound has" in capsys.readouterr().out


@pytest.mark.slow
def test_memory_is_flat_in_a_videos_length(tmp_path):
    def peak(frames):
        folder = stored_run(tmp_path / str(frames), "video.mkv")
        write_media(tmp_path / str(frames) / "video.mkv", frames)
        tracemalloc.start()
        try:
            assert run_command(["compare", folder, folder, "--min-psnr", "99"]) == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(810) <= min(1.2 * peak(81), 810 * 64 * 96 * 3 / 4)


def test_times_that_cannot_be_told_apart_are_ranked_by_work():
    def winner(*rows):
        scores = [Score(Variant(name), *figures, 45, 40, 1, None) for name, *figures in rows]
        best = fastest(scores, 30, 0, noise=0.1)
        return best and best.variant.method

    assert winner(("lucky", 2.05, 2.0), ("less work", 1.95, 2.3)) == "less work"
    assert winner(("fast", 2.5, 2.6), ("costly to run", 1.9, 3.0)) == "fast"
    assert winner(("skips nothing", 1.06, 1.0)) is None


def test_a_good_mean_does_not_win_with_a_poor_tenth_percentile():
    uneven, even = (
        Score(Variant("a"), 3, 3, 35, 28, 1, None),
        Score(Variant("b"), 2, 2, 34, 31, 1, None),
    )
    assert fastest([uneven, even], 30, 0, noise=0.1) == even


def test_edits_follow_links_and_change_a_shared_value_once():
    def node(**inputs):
        return {"class_type": "Any", "inputs": inputs}

    prompt = {
        "many": node(value=40),
        "few": node(value=8),
        "seed": node(value=5),
        "switch": node(on_true=["few", 0], on_false=["many", 0], switch=False),
        "first": node(steps=["switch", 0], noise_seed=["seed", 0]),
        "second": node(steps=["switch", 0], noise_seed=["seed", 0]),
        "manual": node(sigmas="1., 0.9, 0.7, 0.4, 0.0"),
    }
    fewer = applied(prompt, Variant(FEWER, {"speedup": 2}), {})
    assert [fewer[key]["inputs"]["value"] for key in ("many", "few", "seed")] == [20, 4, 5]
    assert fewer["manual"]["inputs"]["sigmas"] == "1, 0.7, 0.0"
    assert reseeded(prompt, 1)["seed"]["inputs"]["value"] == 6


def timed(denoising, **fields):
    def change(stored):
        stored["stages_ms"]["denoising"] = denoising
        stored["runs"][0] |= {"loading_ms": 0, "warmup_ms": 0, "extra_ms": 0, **fields}

    return change


@pytest.mark.parametrize("wait", ["loading_ms", "warmup_ms", "extra_ms"])
def test_no_wait_counts_for_or_against_a_cache(tmp_path, wait):
    def passes(base, new, least):
        sides = stored_run(tmp_path / "a", change=base), stored_run(tmp_path / "b", change=new)
        return run_command(["compare", *sides, "--min-speedup", least]) == 0

    assert passes(timed(200), timed(500, **{wait: 400}), "1.99")
    assert not passes(timed(600, **{wait: 400}), timed(100), "2.01")


def test_a_speed_up_beyond_the_work_is_flagged(tmp_path, capsys):
    half = {"blocks_run": 50, "blocks_total": 100}
    new = stored_run(tmp_path / "new", change=timed(100, **half))
    for plain_ms, is_flagged in ((205, False), (343, True)):
        run_command(["compare", stored_run(tmp_path / "base", change=timed(plain_ms)), new])
        assert ("explains at most 2.00x" in capsys.readouterr().out) == is_flagged


def test_a_miss_is_listed_although_every_gate_passes(tmp_path, capsys):
    results = {}
    for side, levels in (("base", (0, 0)), ("new", (1, 30))):
        for number, level in enumerate(levels):
            folder = stored_run(tmp_path / f"{side}{number}", "a.png")
            Image.new("RGB", (16, 16), (level,) * 3).save(f"{folder}/a.png")
            results.setdefault(side, []).append(read_result(Path(folder)))
    comparison, page = Comparison(*map(joined, results.values())), tmp_path / "page.html"
    assert judge(comparison, Gates(promised=25, fidelity=25), page) == 0
    said = capsys.readouterr().out
    assert "Every gate passed: 25 dB for nine pictures in ten." in said
    assert "Under the fidelity of 25: 1 of 2" in said and "2 pictures cannot show" in said
    data = json.loads(re.search(r'id="data">(.*?)</script>', page.read_text(), re.S)[1])
    assert data["verdict"][1] == "The worst has 18.6 dB, and the mean is 33.4."
    assert re.search(r"#2, seed \d+$", data["pairs"][0]["label"])
    assert all(row[-1] == "-" for row in data["times"][1] if row[0] == "Saving")
