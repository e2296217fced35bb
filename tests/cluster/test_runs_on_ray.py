"""`slipstream run` and `tune`, with a ComfyUI on each of two hosts."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from environments.hosts import wait_until
from slipstream.harness.batch.on_ray import of_the_commonest_kind
from slipstream.harness.tune.variants import PROFILE
from support.graphs import WORKFLOWS

FLUX = [WORKFLOWS / "flux_teacache.json", "--demo-models", "--devices", "ray:cpu,cpu"]
FLUX += ["--set", "EmptySD3LatentImage.batch_size=1"]


def slipstream(*arguments, on_line=lambda line: None):
    """In a process of its own, since Ray's driver does not leave one as it was."""
    command, lines = [sys.executable, "-m", "slipstream.harness.cli", *map(str, arguments)], []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        for line in run.stdout:
            lines.append(line)
            on_line(line)
    return run.returncode, "".join(lines)


def slipstream_losing_a_host(cluster, after, *arguments):
    """Kills the other host at a line that starts with `after`, if given, and rejoins it later."""
    if after is None:
        return slipstream(*arguments)

    def lose_a_host(line):
        if line.startswith(after):
            cluster.other.kill()

    outcome = slipstream(*arguments, on_line=lose_a_host)
    cluster.rejoin()
    return outcome


def results_in(folder):
    return {path.parent.name: json.loads(path.read_bytes()) for path in folder.glob("*/run.json")}


@pytest.mark.parametrize("resume", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_runs_that_lose_a_host_finish_exactly_once_and_resume(cluster, tmp_path, resume):
    command = ("run", *FLUX, "--set", "KSampler.steps=20", "--output", tmp_path)
    code, printed = slipstream_losing_a_host(cluster, "[2/", *command, "--seeds", 8)
    assert code == 0, printed
    assert "Lost the ComfyUI on 10.77.0.2" in printed and "8 of 8 runs finished" in printed
    first = results_in(tmp_path / "runs")
    assert sorted(first) == sorted(path.name for path in (tmp_path / "runs").iterdir())
    seeds = sorted(result["runs"][0]["settings"]["seed"] for result in first.values())
    assert seeds == list(range(seeds[0], seeds[0] + 8))
    if resume:
        code, printed = slipstream(*command, "--seeds", 9)
        assert code == 0 and "8 of 9 runs are done already" in printed, printed
        second = results_in(tmp_path / "runs")
        assert len(second) == 9 and all(second[name] == result for name, result in first.items())
    wait_until(
        lambda: not any("launch.py" in " ".join(p.cmdline()) for p in cluster.other.processes()), 30
    )


@pytest.mark.thorough
@pytest.mark.parametrize("lost_after", [None, "Learning a profile", "[1/"])
def test_tune_shares_its_profile_and_survives_a_lost_host(cluster, tmp_path, lost_after):
    options = ("--set", "KSampler.steps=10", "--seeds", 2, "--min-psnr", 20, "--output", tmp_path)
    command = ("tune", *FLUX, *options, "--method", PROFILE)
    code, printed = slipstream_losing_a_host(cluster, lost_after, *command)
    assert code == 0, printed
    assert printed.count("Lost the ComfyUI on 10.77.0.2") == bool(lost_after), printed
    results = results_in(tmp_path / "trials")
    assert {path.name for path in (tmp_path / "trials").iterdir()} == {*results, "profiles"}
    runs = [result["runs"][0] for result in results.values()]
    assert sorted(run["learning"]["pictures"] for run in runs if "learning" in run) == [1, 2, 3, 4]
    messages = [run["cache"]["message"] for run in runs if run["cache"]]
    assert len(messages) > 4 and all("(profile 'tune-" in message for message in messages)


def test_times_are_compared_within_one_kind_of_device():
    members = [SimpleNamespace(about=SimpleNamespace(kind=kind)) for kind in ("A", "B", "B")]
    assert of_the_commonest_kind(members) == members[1:]
