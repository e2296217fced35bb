"""`slipstream compare` on real runs: its table, its gates and its page."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from slipstream.harness.cli import run_command
from slipstream.harness.graphs.edits import without_lossy
from slipstream.harness.runner import run_prompt
from slipstream.runtime.reporting.report import NOTHING_MEASURED
from support.graphs import SAMPLES, node_id

TITLE = "</script><img src=x onerror=alert(1)> | [a](b) 猫"


@pytest.fixture(scope="module")
def runs(server, example, tmp_path_factory):
    folder = tmp_path_factory.mktemp("my runs")

    def prompt(*overrides):
        graph = example("flux_cache_dit", "EmptySD3LatentImage.batch_size=1", *overrides)
        for kind in ("KSampler", "SaveImage"):
            graph[node_id(graph, kind)]["_meta"]["title"] = TITLE
        return graph

    prompts = {
        "base": without_lossy(prompt(), server.client.object_info),
        "cached": prompt(),
        "never_hits": prompt("SlipstreamCacheDiT.rdt=0.000001"),
        "other_size": prompt("EmptySD3LatentImage.width=64"),
    }
    for name, graph in prompts.items():
        run_prompt(server.client, graph, folder / name)
    return folder


@pytest.fixture
def compare(runs, capsys):
    def run(new, *flags, base="base"):
        code = run_command(["compare", str(runs / base), str(runs / new), *map(str, flags)])
        return code, "".join(capsys.readouterr())

    return run


def test_the_table_holds_the_runs_own_figures(compare, runs):
    code, text = compare("cached", "--min-speedup", 0.01, "--min-psnr", 20, "--require-skips")
    assert (code, "Every gate passed" in text) == (0, True)
    base, new = (
        result["stages_ms"]["denoising"]
        - sum(result["runs"][0][wait] for wait in ("loading_ms", "warmup_ms", "extra_ms"))
        for result in (json.loads((runs / n / "run.json").read_bytes()) for n in ("base", "cached"))
    )
    row = next(line for line in text.splitlines() if line.startswith("| Denoising"))
    assert row.replace("|", " ").split()[1:] == [
        f"{base:,.0f}",
        f"{new:,.0f}",
        f"{new - base:+,.0f}",
        f"{base / new:.2f}x",
    ]
    pictures = [np.asarray(Image.open(next((runs / n).glob("*.png")))) for n in ("base", "cached")]
    assert f"{peak_signal_noise_ratio(*pictures):.1f} dB" in text
    assert f"{structural_similarity(*pictures, channel_axis=-1):.4f}" in text
    assert r"\</script\>\<img src=x onerror=alert(1)\> \| \[a\](b) 猫" in text


def test_a_cache_that_never_hits_fails_the_gate(compare):
    assert compare("never_hits", "--min-psnr", 99)[0] == 0  # its pictures are perfect
    code, text = compare("never_hits", "--require-skips")
    assert code == 1
    assert "nothing was skipped, because" in text.split("FAILED")[1]


@pytest.mark.parametrize(
    ("new", "flags", "words"),
    [
        ("base", ["--require-skips"], "no Slipstream cache ran"),
        ("base", ["--min-speedup", 1.01], "1.000x as fast, not 1.01x"),
        ("cached", ["--min-psnr", 99], "not 99 or more"),
        ("other_size", ["--min-psnr", 1], "sizes differ (96x96, 1 frames and 64x96"),
        ("absent", [], "Cannot read"),
    ],
)
def test_gates_fail_with_their_cause(compare, new, flags, words):
    code, text = compare(new, *flags)
    assert (code, words in text) == (1, True), text


def test_a_lost_picture_fails_the_fidelity_gate(compare, runs, tmp_path):
    next(shutil.copytree(runs / "cached", tmp_path / "copy").glob("*.png")).unlink()
    code, text = compare(tmp_path / "copy", "--min-psnr", 1)
    assert (code, "unreadable" in text) == (1, True)


@pytest.mark.parametrize("sample", ["run_v1.json", "timing_v1.json"])
def test_stored_version_1_files_open(compare, tmp_path, sample):
    flags = ("--html", tmp_path / "page.html", "--require-skips", "--min-speedup", 1)
    assert compare(SAMPLES / sample, *flags, base=SAMPLES / sample)[0] == 0
    newer = json.loads((SAMPLES / sample).read_bytes()) | {"version": 99}
    (tmp_path / "newer.json").write_text(json.dumps(newer))
    assert "from a newer Slipstream" in compare(tmp_path / "newer.json")[1]


def test_mp4_outputs_are_compared(server, example, compare, tmp_path):
    prompt = example("wan_teacache", "KSampler.steps=8")
    save = node_id(prompt, "SaveAnimatedWEBP")
    prompt["video"] = {
        "class_type": "CreateVideo",
        "inputs": {"images": prompt[save]["inputs"]["images"], "fps": 8},
    }
    options = {"video": ["video", 0], "filename_prefix": "v", "format": "auto", "codec": "auto"}
    prompt[save] = {"class_type": "SaveVideo", "inputs": options}
    run_prompt(server.client, prompt, tmp_path / "video")
    code, text = compare(tmp_path / "video", "--min-psnr", 99, base=tmp_path / "video")
    assert (code, "identical" in text) == (0, True)


def test_the_page_stands_alone_and_keeps_titles_as_text(compare, browser, tmp_path, pytestconfig):
    compare("cached", "--html", tmp_path / "page.html")
    with browser.new_context(offline=True) as context:
        page, errors, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url.split(":")[0]))
        page.goto((tmp_path / "page.html").as_uri())
        expect(page.locator("[data-state]")).to_have_count(2 * 28)
        expect(page.locator(".slipstream-title").first).to_contain_text(TITLE)
        assert page.locator("img").evaluate_all("(all) => all.map((i) => i.naturalWidth)") == [
            96,
            96,
        ]
        assert (errors, [scheme for scheme in requests if scheme != "data"]) == ([], ["file"])
        if folder := pytestconfig.getoption("--screenshots"):
            page.screenshot(path=folder / "comparison.png", full_page=True)


@pytest.mark.parametrize("width", [1300, 390], ids=["desktop", "phone"])
def test_the_page_draws_equal_times_at_equal_heights(browser, tmp_path, width):
    report = json.loads((SAMPLES / "timing_v1.json").read_bytes())
    (tmp_path / "new.json").write_text(json.dumps(report))
    for run in report["runs"]:  # fewer figures beside the chart
        run.update(cache=None, estimated_speedup=None, measured_speedup=None)
    (tmp_path / "base.json").write_text(json.dumps(report))
    assert run_command(["compare", str(tmp_path / "base.json"), str(tmp_path / "new.json")]) == 0
    with browser.new_context(viewport={"width": width, "height": 800}) as context:
        page = context.new_page()
        page.goto((tmp_path / "comparison.html").as_uri())
        heights = page.locator("[data-index='1'] .slipstream-bar").evaluate_all(
            "(bars) => bars.map((bar) => bar.getBoundingClientRect().height)"
        )
        assert heights[0] == pytest.approx(heights[len(heights) // 2], abs=0.5)
        assert heights[0] > 20
        assert page.locator(".slipstream-plot").first.bounding_box()["width"] > 200
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_report_of_a_reused_result_is_explained(browser, tmp_path, capsys):
    report = json.loads((SAMPLES / "timing_v1.json").read_bytes())
    (tmp_path / "new.json").write_text(json.dumps(report | {"runs": [], "note": NOTHING_MEASURED}))
    run_command(["compare", str(SAMPLES / "timing_v1.json"), str(tmp_path / "new.json")])
    assert "ComfyUI reused the sampler" in capsys.readouterr().out
    with browser.new_context() as context:
        page = context.new_page()
        page.goto((tmp_path / "comparison.html").as_uri())
        text = page.inner_text("main")
        assert "ComfyUI reused the sampler" in text and "add Per-Step Timing" not in text
        assert page.locator("table").count() == 0
