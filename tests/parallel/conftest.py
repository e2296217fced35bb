import gc
import sys

import pytest

collect_ignore_glob = ["test_*.py"] if sys.platform == "win32" else []  # it has no CPU workers


def _kept_pool(devices):
    from support.parallel import spread  # pytest reads this file before ComfyUI is chosen

    keeper = spread("wan", devices)  # a pool ends with its last model, and takes seconds to start
    yield devices
    del keeper
    gc.collect()


@pytest.fixture(scope="module")
def two():
    yield from _kept_pool("cpu,cpu")


@pytest.fixture(scope="module")
def four():
    yield from _kept_pool("cpu,cpu,cpu,cpu")
