import gc
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from slipstream.harness.host import DEFAULT_VERSION, PINNED, find_host, pinned_copy
from slipstream.harness.library import import_comfyui

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--comfyui",
        default=DEFAULT_VERSION,
        help=f"a pinned version ({', '.join(PINNED)}) or a ComfyUI folder",
    )
    parser.addoption("--cuda", action="store_true", help="run the CPU's tests on CUDA, in fp32")
    parser.addoption("--thorough", action="store_true", help="also the slow repeats that CI omits")
    parser.addoption("--write-docs", action="store_true", help="regenerate the support table")
    parser.addoption("--front-end", help="the `static` folder of another front-end package")
    parser.addoption("--screenshots", type=Path, help="a folder for the browser tests' screenshots")


def pytest_configure(config):
    wanted = config.getoption("--comfyui")
    config.host = find_host(pinned_copy(wanted) if wanted in PINNED else Path(wanted))
    # ComfyUI picks its device once a process, and the other tests' tolerances are the CPU's.
    only_gpu_tests = all("gpu" in Path(path.split("::")[0]).parts[-2:] for path in config.args)
    import_comfyui(config.host.root, cpu=not (only_gpu_tests or config.getoption("--cuda")))
    if config.getoption("--cuda"):
        from comfy.cli_args import args

        args.fp32_unet = args.fp32_vae = args.fp32_text_enc = True
        torch.backends.cudnn.allow_tf32 = False


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        slow = [item for item in items if item.get_closest_marker("thorough")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="module", autouse=True)
def _quick_garbage_collection():
    """ComfyUI collects often, and scanning torch's and its own objects takes half a second."""
    gc.collect()
    gc.freeze()


def pytest_report_header(config):
    return f"ComfyUI: {config.host.root}"
