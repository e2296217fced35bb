"""Sequence parallelism on a real server: its examples, and ranks that die, freeze or run short."""

import sys
from dataclasses import replace

import psutil
import pytest

from slipstream.harness.demo.swap import DEMO_SERVER
from slipstream.harness.errors import HarnessError
from slipstream.harness.media.fidelity import psnr, result_frames
from slipstream.harness.runner import run_prompt
from slipstream.harness.server import running_server
from support.graphs import ended, report_of
from support.parallel import workers_of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no CPU workers")
LOADER = "SlipstreamSequenceParallelLoader"
TWO_RANKS = f"{LOADER}.devices=cpu,cpu"


@pytest.fixture(scope="module")
def own(pytestconfig):
    with running_server(pytestconfig.host, replace(DEMO_SERVER, cpu=True)) as server:
        yield server


@pytest.fixture
def queue(own, example):
    """Samples on two ranks, and calls `meddle` with the workers at the second step."""

    def run(steps=6, meddle=None, *settings):
        settings += (TWO_RANKS, f"KSampler.steps={steps}", "EmptySD3LatentImage.batch_size=1")
        settings += ("SlipstreamStepTiming.always_resample=true",)
        prompt = example("flux_sequence_parallel", *settings)

        def listener(kind, data):
            if meddle and kind == "slipstream.steps" and data["run"]["steps"][0]["index"] == 0:
                meddle(workers_of(own.pid))

        (report,) = report_of(own.client.execute(prompt, 180, listener))["runs"]
        return [call["distance"] for step in report["steps"] for call in step["calls"]]

    return run


@pytest.mark.parametrize("name", ["flux_sequence_parallel", "wan_sequence_parallel"])
def test_the_examples_on_two_cpu_ranks(own, example, tmp_path, name):
    frames, runs = [], []
    latent = "EmptySD3LatentImage" if "flux" in name else "EmptyHunyuanLatentVideo"
    small = ("KSampler.steps=12", f"{latent}.batch_size=1")
    for folder, overrides in (("alone", ()), ("spread", [TWO_RANKS])):
        result = run_prompt(own.client, example(name, *small, *overrides), tmp_path / folder)
        frames.append(result_frames(result, tmp_path / folder))
        runs += result["runs"]
    assert runs[0]["parallel"] is None
    assert runs[1]["parallel"]["devices"] == ["cpu", "cpu"]
    assert runs[0]["blocks_run"] == runs[1]["blocks_run"] < runs[1]["blocks_total"]
    assert psnr(*frames) > 60


@pytest.mark.parametrize("settings", [(), (f"{LOADER}.cfg_parallel=true", "KSampler.cfg=3")])
def test_an_interrupt_keeps_the_workers(own, queue, settings):
    expected, workers = queue(6, None, *settings), workers_of(own.pid)
    with pytest.raises(HarnessError, match="interrupted"):
        queue(200, lambda _: own.client.request("POST", "/interrupt", json={}), *settings)
    assert queue(6, None, *settings) == expected
    assert workers_of(own.pid) == workers
    sockets = [c for worker in workers for c in worker.net_connections()]
    assert {c.laddr.ip for c in sockets} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("harm", "timeout", "message"),
    [
        (psutil.Process.kill, 900, r"rank . \(cpu\) ended \(killed"),
        (psutil.Process.suspend, 10, "no answer within 10 s"),
    ],
    ids=["killed", "frozen"],
)
def test_a_lost_rank_fails_one_prompt(own, queue, harm, timeout, message):
    expected, harmed = queue(), []

    def meddle(workers):
        harmed.extend(workers)
        harm(workers[1])

    with pytest.raises(HarnessError, match=message):
        queue(200, meddle, f"{LOADER}.timeout={timeout}")
    assert ended(harmed)
    assert queue() == expected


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
