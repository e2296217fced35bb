"""Everything that CI runs: the linters, the tests, and some tests on the older ComfyUI."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .host import DEFAULT_VERSION, PACK_ROOT, PINNED, pinned_copy
from .links import link_folder

# Without --thorough: what meets ComfyUI's own code, in one precision.
ON_OLDER_COMFYUI = (
    "not (bf16 or test_memory or test_compile or test_any_settings or test_auto_cache "
    "or test_a_damaged or test_a_name_stays or test_profiles.py or test_any_sampler)"
    " or test_a_figure_comes_only"
)
# Without --thorough, the second device runs its own rules and a test or two of each node.
ON_SECOND = (
    "test_device_rules or test_the_main_job or test_speedup_1 or test_an_inpainting_mask "
    "or test_inpainting_and_img2img or test_auto_cache_computes_around or test_timing_changes"
)


def _module(*command: str, cwd: Path = PACK_ROOT) -> bool:
    return _command(" ".join(command), [sys.executable, "-m", *command], cwd)


def _command(title: str, command: list[str], cwd: Path) -> bool:
    """Whether it passes. Its output comes in one piece, since two commands run at a time."""
    environment = {**os.environ, "MYPY_CACHE_DIR": str(PACK_ROOT / ".mypy_cache")}
    environment.setdefault("OMP_NUM_THREADS", "1")
    print(f"Running {title}", flush=True)
    merged: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(command, cwd=cwd, env=environment, **merged)
    print(f"\n== {title}\n{result.stdout}", flush=True)
    return result.returncode == 0


def _import_layers() -> bool:
    lint = [shutil.which("lint-imports", path=Path(sys.executable).parent) or "lint-imports"]
    return _command("lint-imports", [*lint, "--no-cache"], PACK_ROOT)


def _mypy() -> bool:
    # The checkout's name may not be a module's, and mypy then misses errors across packages.
    with tempfile.TemporaryDirectory() as scratch:
        link_folder(PACK_ROOT, Path(scratch, "slipstream"))
        for package in ("comfy", "comfy_execution"):
            link_folder(pinned_copy() / package, Path(scratch, package))
        config = str(PACK_ROOT / "pyproject.toml")
        return _module("mypy", "--config-file", config, "-p", "slipstream", cwd=Path(scratch))


def main(arguments: list[str]) -> int:
    if arguments not in ([], ["--thorough"]):
        return subprocess.call([sys.executable, "-m", "pytest", *arguments], cwd=PACK_ROOT)
    pytest = partial(partial, _module, "pytest", "-q", "-p", "no:cacheprovider", *arguments)
    in_process = ("tests/integration", "tests/parity")
    slowest = ("tests/e2e/test_install.py", "tests/e2e/page")
    on_older = in_process if arguments else ("tests/integration", "-k", ON_OLDER_COMFYUI)
    older = [version for version in PINNED if version != DEFAULT_VERSION]
    checks: list[Callable[[], bool]] = [
        partial(_module, "ruff", "check"),
        partial(_module, "ruff", "format", "--check"),
        pytest("tests/e2e", *(f"--ignore={path}" for path in slowest)),  # the longest start first
        pytest("tests/parallel"),
        pytest(*in_process, "tests/unit"),
        pytest(*slowest),
        pytest("tests/cluster"),
        _mypy,
        *(pytest(f"--comfyui={version}", *on_older) for version in older),
        _import_layers,
        pytest("--device=second", "tests/integration", *([] if arguments else ["-k", ON_SECOND])),
        *([pytest("--device=cuda", "tests/integration", "tests/gpu")] * torch.cuda.is_available()),
    ]
    with ThreadPoolExecutor(2) as two_at_a_time:
        passed = all(list(two_at_a_time.map(lambda check: check(), checks)))
    print("All checks passed." if passed else "Some checks FAILED; see above.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
