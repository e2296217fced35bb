"""The cluster's benchmark on two test hosts, with and without 1 ms of delay each way. Needs root.

    PYTHONPATH=tests python tests/environments/cluster_speed.py [flags of `slipstream benchmark`]

Not every kernel has netem, so the slow link is a process that holds each packet back.
"""

import fcntl
import multiprocessing
import os
import select
import socket
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress

from environments.hosts import LINK, direct_link, ip, join, two_hosts

TUNSETIFF, TUN_WITHOUT_HEADER, DELAY = 0x400454CA, 0x1001, 0.001
BENCHMARK = ["benchmark", "--devices", "ray:cpu,cpu", "--part", "traffic"]


def forward(ends):
    waiting = deque()
    while True:
        timeout = max(0, waiting[0][0] - time.monotonic()) if waiting else None
        for end in select.select(ends, [], [], timeout)[0]:
            waiting.append((time.monotonic() + DELAY, ends[end == ends[0]], os.read(end, 65536)))
        while waiting and waiting[0][0] <= time.monotonic():
            with suppress(OSError):  # while the other end is not up yet
                os.write(*waiting.popleft()[1:])


def slow_link(head, other, stack):
    ends = []
    for host in (head, other):
        with host.entered():
            ends.append(os.open("/dev/net/tun", os.O_RDWR))
            fcntl.ioctl(ends[-1], TUNSETIFF, struct.pack("16sH", LINK.encode(), TUN_WITHOUT_HEADER))
        stack.callback(os.close, ends[-1])
        ip("-n", host.namespace, "link", "set", LINK, "mtu", "65000")
    forwarder = multiprocessing.get_context("fork").Process(target=forward, args=(ends,))
    forwarder.start()
    stack.callback(forwarder.kill)


def round_trip_ms(host):
    with host.entered():
        server = socket.create_server((host.address, 0))
    with server:
        started = time.perf_counter()
        socket.create_connection(server.getsockname()).close()
        return (time.perf_counter() - started) * 1000


if __name__ == "__main__":
    for link in (direct_link, slow_link):
        with two_hosts(link) as (_, other):
            join(other)
            trip = sorted(round_trip_ms(other) for _ in range(9))[4]
            print(f"\nWith a round trip of {trip:.2f} ms:\n", flush=True)
            command = [sys.executable, "-m", "slipstream.harness.cli", *BENCHMARK, *sys.argv[1:]]
            subprocess.run(command, check=True)
