import gc
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def _workers_can_import_support():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session", autouse=True)
def _workers_start_quickly(_workers_can_import_support, pytestconfig, thorough):
    from support.workers.forked import forked_workers

    is_forked = sys.platform == "linux" and pytestconfig.getoption("--device") == "cpu"
    with forked_workers(pytestconfig.host.root) if is_forked and not thorough else nullcontext():
        yield


def _kept_pool(devices):
    from support.workers.loading import spread  # pytest reads this file before ComfyUI is chosen

    keeper = spread("wan", devices)  # a pool ends with its last model, and takes seconds to start
    yield devices
    del keeper
    gc.collect()


@pytest.fixture(scope="session")
def three():
    yield from _kept_pool("cpu,cpu,cpu")


@pytest.fixture(scope="session")
def two():
    yield from _kept_pool("cpu,cpu")


@pytest.fixture(scope="session")
def four():
    yield from _kept_pool("cpu,cpu,cpu,cpu")
