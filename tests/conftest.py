import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from slipstream.harness.demo.pretrained import pretrained_folder
from slipstream.harness.errors import HarnessError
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
    parser.addoption(
        "--device",
        choices=("cpu", "second", "cuda"),
        default="cpu",
        help="where the tests in this process sample; `second` is support/second_device.py",
    )
    parser.addoption("--thorough", action="store_true", help="also the slow repeats that CI omits")
    parser.addoption("--write-docs", action="store_true", help="regenerate the support table")
    parser.addoption("--front-end", help="the `static` folder of another front-end package")
    parser.addoption("--screenshots", type=Path, help="a folder for the browser tests' screenshots")


def pytest_configure(config):
    wanted = config.getoption("--comfyui")
    config.host = find_host(pinned_copy(wanted) if wanted in PINNED else Path(wanted))
    device = config.getoption("--device")  # ComfyUI picks its device once in a process.
    if device == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device=cuda needs a CUDA device, and torch sees none.")
    import_comfyui(config.host.root, cpu=device != "cuda")
    if device == "second":
        from support.second_device import move_comfyui_onto_it

        move_comfyui_onto_it()
    elif device == "cuda":
        from comfy.cli_args import args

        # The tests choose bf16 themselves, and their other tolerances are those of fp32.
        args.fp32_unet = args.fp32_vae = args.fp32_text_enc = True
        torch.backends.cudnn.allow_tf32 = False


def pytest_collection_modifyitems(config, items):
    device = config.getoption("--device")

    def is_repeat(item):
        """A mark such as `thorough(dtype=...)` takes only the cases that have those parameters."""
        case = item.callspec.params if hasattr(item, "callspec") else {}
        return any(
            all(case[name] == value for name, value in mark.kwargs.items())
            for mark in item.iter_markers("thorough")
        )

    def is_wanted(item):
        devices = item.get_closest_marker("devices")
        is_too_slow = is_repeat(item) and not config.getoption("--thorough")
        return not is_too_slow and (devices is None or device in devices.args)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(scope="module", autouse=True)
def _quick_garbage_collection():
    """ComfyUI collects often, and scanning torch's and its own objects takes half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def thorough(pytestconfig):
    return pytestconfig.getoption("--thorough")


@pytest.fixture(scope="session")
def pretrained():
    try:
        return pretrained_folder()
    except HarnessError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


def pytest_report_header(config):
    return f"ComfyUI: {config.host.root}"
