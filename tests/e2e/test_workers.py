"""Sequence parallelism on a real server: its examples, and ranks that die, freeze or run short."""

import sys
from dataclasses import replace

import psutil
import pytest

from slipstream.harness.demo.swap import DEMO_SERVER
from slipstream.harness.errors import HarnessError
from slipstream.harness.graphs.edits import feeding, overridden
from slipstream.harness.media.fidelity import psnr, result_frames
from slipstream.harness.runner import run_prompt
from slipstream.harness.server import running_server
from slipstream.harness.workflow import read_workflow, to_prompt
from support.graphs import WORKFLOWS, ended, node_id, report_of
from support.workers.loading import FOLDER, model_file, workers_of
from support.workers.vaes import vae_file

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no CPU workers")
LOADER = "SlipstreamSequenceParallelLoader"
TWO_RANKS = f"{LOADER}.devices=cpu,cpu"


@pytest.fixture(scope="module")
def own(pytestconfig):
    for kind in ("h3", "ltx2", "flux_3_heads"):
        model_file(kind)
    vae_file("wan")
    more = (("diffusion_models", FOLDER), ("vae", FOLDER / "vae"))
    options = replace(DEMO_SERVER, cpu=True, model_folders=(*DEMO_SERVER.model_folders, *more))
    with running_server(pytestconfig.host, options) as server:
        yield server


@pytest.fixture
def queue(own, example):
    """Samples on two ranks, and calls `meddle` with the workers at the second step."""

    def run(steps=6, meddle=None, *settings):
        settings += (TWO_RANKS, f"KSampler.steps={steps}", "EmptySD3LatentImage.batch_size=1")
        settings += ("SlipstreamStepTiming.always_resample=true",)
        prompt = overridden(example("flux_sequence_parallel"), settings, own.client.object_info)

        def listener(kind, data):
            if meddle and kind == "slipstream.steps" and data["run"]["steps"][0]["index"] == 0:
                meddle(workers_of(own.pid))

        (report,) = report_of(own.client.execute(prompt, 180, listener))["runs"]
        return [call["distance"] for step in report["steps"] for call in step["calls"]]

    return run


@pytest.mark.thorough(killed=True)
@pytest.mark.parametrize("killed", [False, True], ids=["first", "after a killed worker"])
def test_the_vae_in_a_workflow(own, example, tmp_path, killed):
    """It comes first, since its run without workers would end any that are running."""

    def pictures(folder, devices, seed):
        small = (
            "KSampler.steps=2",
            "EmptyHunyuanLatentVideo.batch_size=1",
            f"KSampler.seed={seed}",
        )
        prompt = example("wan_sequence_parallel", *small)
        inputs = {"vae_name": vae_file("wan"), "devices": devices}
        prompt[node_id(prompt, "DemoVAELoader")].update(
            class_type="SlipstreamParallelVAELoader", inputs=inputs
        )
        return result_frames(run_prompt(own.client, prompt, tmp_path / folder), tmp_path / folder)

    whole = pictures("whole", "auto", 1)
    if killed:
        pictures("first", "cpu,cpu", 2)
        workers = workers_of(own.pid)
        workers[0].kill()
        assert ended(workers[:1])
    assert psnr(whole, pictures("second", "cpu,cpu", 1)) > 60


@pytest.mark.parametrize("name", ["flux_sequence_parallel", "wan_sequence_parallel"])
def test_the_examples_on_two_cpu_ranks(server, own, example, tmp_path, name):
    frames, runs = [], []
    latent = "EmptySD3LatentImage" if "flux" in name else "EmptyHunyuanLatentVideo"
    small = ("KSampler.steps=12", f"{latent}.batch_size=1")
    # A prompt without workers would end those of `own`, and they take long to start.
    for folder, host, overrides in (("alone", server, ()), ("spread", own, [TWO_RANKS])):
        result = run_prompt(host.client, example(name, *small, *overrides), tmp_path / folder)
        frames.append(result_frames(result, tmp_path / folder))
        runs += result["runs"]
    assert runs[0]["parallel"] is None
    assert runs[1]["parallel"]["devices"] == ["cpu", "cpu"]
    # Wan's two prompts are one call in one process, and two in the workers.
    shares = [run["blocks_run"] / run["blocks_total"] for run in runs]
    assert shares[0] == shares[1] < 1
    assert psnr(*frames) > 60


@pytest.mark.parametrize("kind", ["h3", "ltx2"])
def test_the_examples_with_sound_up_to_their_latents(own, kind, tmp_path):
    """On a tiny random model of the real class, with stand-ins for the encoders."""
    info = own.client.object_info
    prompt = to_prompt(read_workflow(WORKFLOWS / f"{kind}_sequence_parallel.json"), info)
    prompt[node_id(prompt, LOADER)]["inputs"].update(
        unet_name=model_file(kind).name, devices="cpu,cpu"
    )
    for node in prompt.values():
        if node["class_type"] in ("CLIPLoader", "LTXAVTextEncoderLoader"):
            node.update(class_type="DemoCLIPLoader", inputs={})
        elif node["class_type"] == "VAELoader":
            node.update(class_type="DemoVAELoader", inputs={"family": "wan"})
        elif node["class_type"] == "LTXVEmptyLatentAudio":
            node.update(class_type="DemoEmptyAudioLatent", inputs={})
        elif "length" in node["inputs"]:
            node["inputs"].update(width=96, height=64, length=9)
    report = node_id(prompt, "SlipstreamTimingReport")
    (run,) = run_prompt(own.client, {k: prompt[k] for k in feeding(prompt, [report])}, tmp_path)[
        "runs"
    ]
    assert run["parallel"]["devices"] == ["cpu", "cpu"]
    assert len(run["steps"]) == {"h3": 20, "ltx2": 8}[kind]


SHARDED = (f"{LOADER}.weights=sharded",)
TENSOR = (f"{LOADER}.weights=tensor_parallel", f"{LOADER}.unet_name=flux_3_heads_0.safetensors")


@pytest.mark.parametrize(
    "settings", [(), (f"{LOADER}.cfg_parallel=true", "KSampler.cfg=3"), SHARDED, TENSOR]
)
def test_an_interrupt_keeps_the_workers(own, queue, settings):
    expected, workers = queue(6, None, *settings), workers_of(own.pid)
    with pytest.raises(HarnessError, match="interrupted"):
        queue(200, lambda _: own.client.request("POST", "/interrupt", json={}), *settings)
    assert queue(6, None, *settings) == expected
    assert workers_of(own.pid) == workers
    sockets = [c for worker in workers for c in worker.net_connections()]
    assert {c.laddr.ip for c in sockets} == {"127.0.0.1"}


@pytest.mark.thorough(harm=psutil.Process.suspend)  # tests/parallel freezes a worker too.
@pytest.mark.parametrize(
    ("harm", "timeout", "message"),
    [
        (psutil.Process.kill, 900, r"rank . \(cpu\) ended \(killed"),
        (psutil.Process.suspend, 10, "no answer within 10 s"),
    ],
    ids=["killed", "frozen"],
)
@pytest.mark.parametrize(
    "settings",
    [(), *(pytest.param(each, marks=pytest.mark.thorough) for each in (SHARDED, TENSOR))],
    ids=["replicated", "sharded", "tensor_parallel"],
)
def test_a_lost_rank_fails_one_prompt(own, queue, harm, timeout, message, settings):
    expected, harmed = queue(6, None, *settings), []

    def meddle(workers):
        harmed.extend(workers)
        harm(workers[1])

    with pytest.raises(HarnessError, match=message):
        queue(200, meddle, f"{LOADER}.timeout={timeout}", *settings)
    assert ended(harmed)
    assert queue(6, None, *settings) == expected


@pytest.mark.thorough  # tests/parallel does the same without a server.
@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's memory")
def test_a_rank_out_of_memory_fails_one_prompt(own, queue, example):
    expected, worker = queue(), workers_of(own.pid)[1]
    worker.rlimit(psutil.RLIMIT_AS, [worker.memory_info().vms + 50_000_000] * 2)
    large = example("flux_sequence_parallel", TWO_RANKS, "EmptySD3LatentImage.batch_size=1024")
    with pytest.raises(HarnessError, match=r"rank . \(cpu\) .*memory"):
        own.client.execute(large, 180)
    assert queue() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can end a frozen orphan")
def test_no_worker_outlives_a_killed_host(own, queue):
    """Last, since it ends the server."""
    queue()
    workers = workers_of(own.pid)
    assert len(workers) == 2

    def kill_the_host(workers):
        workers[0].suspend()
        psutil.Process(own.pid).kill()

    with pytest.raises(HarnessError, match="went away"):
        queue(200, kill_the_host)
    assert ended(workers)
