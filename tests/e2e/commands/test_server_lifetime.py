"""The harness stops the ComfyUI that it started, however the run ends."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from slipstream.harness.errors import HarnessError
from slipstream.harness.host import Host
from slipstream.harness.server import ServerOptions, running_server
from support.graphs import WORKFLOWS, ended


@pytest.fixture
def sampling(pytestconfig, tmp_path):
    """`slipstream run` in the middle of a long run on a ComfyUI of its own."""
    command = [
        sys.executable,
        "-m",
        "slipstream.harness.cli",
        "run",
        WORKFLOWS / "flux_teacache.json",
    ]
    command += ["--demo-models", "--cpu", "--json", "--set", "KSampler.steps=10000"]
    environment = os.environ | {
        "SLIPSTREAM_COMFYUI": str(pytestconfig.host.root),
        "TMPDIR": str(tmp_path),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes) as harness:
        try:
            assert any("KSampler" in line for line in harness.stderr)
            yield harness, psutil.Process(harness.pid).children(recursive=True)
        finally:
            harness.kill()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM handlers")
def test_terminating_the_harness(sampling, tmp_path):
    harness, children = sampling
    listening = [c for p in children for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    harness.send_signal(signal.SIGTERM)
    assert harness.wait(30) == 130
    assert ended(children)
    assert not list(tmp_path.glob("slipstream-*"))


def test_killing_the_harness(sampling):
    harness, children = sampling
    harness.kill()
    assert ended(children)


def test_the_server_dying(sampling):
    harness, children = sampling
    for child in children:
        child.kill()
    assert harness.wait(30) == 1
    error = json.loads(harness.stdout.read())["error"]
    assert "went away during the run" in error
    assert "ComfyUI's log ends" in error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (ServerOptions(cpu=True, arguments=("--no-such-flag",)), "unrecognized arguments"),
        (ServerOptions(cpu=True, start_timeout=0.1), "did not start within 0.1 s"),
    ],
)
def test_a_server_that_does_not_start(pytestconfig, options, message):
    before = set(psutil.Process().children())
    host = Host(pytestconfig.host.root, pytestconfig.host.python, pinned=True)
    with pytest.raises(HarnessError, match=message), running_server(host, options):
        pass
    assert set(psutil.Process().children()) == before
