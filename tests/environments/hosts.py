"""Two hosts of a Ray cluster, as network namespaces with a link between them and no route out.

Ray may look up outside addresses as it starts, so the tests never start it anywhere else.
"""

import ctypes
import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil

CLONE_NEWNET, PORT, LINK = 0x40000000, 6379, "link0"
RAY = str(Path(sys.executable).with_name("ray"))


class NoNamespaces(Exception):
    pass


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def _enter(path):
    with open(path) as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns")


@dataclass
class Host:
    namespace: str
    address: str
    log: Path
    ray: subprocess.Popen | None = None

    @contextmanager
    def entered(self):
        """For this thread, and what it starts."""
        with open("/proc/thread-self/ns/net") as before:
            _enter(f"/run/netns/{self.namespace}")
            try:
                yield
            finally:
                _enter(f"/proc/self/fd/{before.fileno()}")

    def start_ray(self, *options, **environment):
        command = [RAY, "start", "--block", "--num-cpus=1", f"--node-ip-address={self.address}"]
        command += ["--object-store-memory=200000000", "--disable-usage-stats", *options]
        with self.entered(), self.log.open("w") as log:
            self.ray = subprocess.Popen(
                command, env=os.environ | environment, stdout=log, stderr=subprocess.STDOUT
            )
        wait_until(lambda: "Ray runtime started" in self.log.read_text() or self.ray.poll(), 90)
        assert self.ray.poll() is None, self.log.read_text()

    def processes(self):
        """Only what the tests started is in their namespace."""
        found = []
        for pid in {*map(int, ip("netns", "pids", self.namespace).split())} - {os.getpid()}:
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(pid))
        return found

    def actors(self):
        found = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                found += [process] * ("Actor" in " ".join(process.cmdline()[:1]))
        return found

    def kill(self):
        for _ in range(2):  # one may have been starting another
            for process in self.processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        if self.ray:
            self.ray.wait()

    def set_link(self, state):
        ip("-n", self.namespace, "link", "set", LINK, state)


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.1)


def direct_link(head, other, stack):
    ends = (LINK, "netns", head.namespace), ("name", LINK, "netns", other.namespace)
    ip("link", "add", *ends[0], "type", "veth", "peer", *ends[1])


@contextmanager
def two_hosts(connect=direct_link):
    """The head runs Ray, and this thread is on it. The other host is yet to join."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        hosts = [
            Host(f"slipstream-{os.getpid()}-{n}", f"10.77.0.{n}", folder / f"{n}.log")
            for n in (1, 2)
        ]
        for host in hosts:
            try:
                ip("netns", "add", host.namespace)
            except (OSError, subprocess.CalledProcessError) as error:
                raise NoNamespaces(f"needs Linux, iproute2 and root: {error}") from None
            stack.callback(ip, "netns", "delete", host.namespace)
            stack.callback(host.kill)
        connect(*hosts, stack)
        for host in hosts:
            ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", LINK)
            ip("-n", host.namespace, "link", "set", "lo", "up")
            host.set_link("up")
        environment = {
            "RAY_ADDRESS": f"{hosts[0].address}:{PORT}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": str(folder),
            "PYTHONUNBUFFERED": "1",
            "no_proxy": "*",
        }
        stack.enter_context(mock.patch.dict(os.environ, environment))
        stack.enter_context(hosts[0].entered())
        hosts[0].start_ray("--head", f"--port={PORT}", "--include-dashboard=false")
        yield hosts


def join(host, **environment):
    host.start_ray(f"--address={os.environ['RAY_ADDRESS']}", **environment)
