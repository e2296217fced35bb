"""Everything that CI runs: the linters, the tests, and some tests on the older ComfyUI."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from subprocess import PIPE, STDOUT

import torch

from .console import markdown_table
from .host import DEFAULT_VERSION, PACK_ROOT, PINNED, pinned_copy
from .links import link_folder

# glibc otherwise returns each large tensor's pages, and a convolution takes a third longer.
KEEP_FREED_MEMORY = f"glibc.malloc.trim_threshold={2**28}:glibc.malloc.mmap_threshold={2**25}"
SLOWEST = 15  # how many tests the summary lists
DURATION = re.compile(r"^([\d.]+)s (?:setup|call|teardown) .*$", re.MULTILINE)


@dataclass(frozen=True)
class Outcome:
    title: str
    passed: bool
    output: str
    wall_seconds: float
    cpu_seconds: float | None  # None on Windows


def _run(title: str, *command: str, cwd: Path = PACK_ROOT) -> Outcome:
    """Prints the command's output in one piece, since two commands run at a time."""
    environment = {**os.environ, "MYPY_CACHE_DIR": str(PACK_ROOT / ".mypy_cache")}
    environment.setdefault("OMP_NUM_THREADS", "1")
    environment.setdefault("GLIBC_TUNABLES", KEEP_FREED_MEMORY)
    print(f"Running {title}\n", end="", flush=True)
    started, cpu = time.monotonic(), None
    with subprocess.Popen(
        command, cwd=cwd, env=environment, stdout=PIPE, stderr=STDOUT, text=True
    ) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        if sys.platform != "win32":
            # This counts the command's descendants too, except those that nothing waited for.
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            cpu = usage.ru_utime + usage.ru_stime
    print(f"\n== {title}: {shlex.join(command[1:])}\n{output}", flush=True)
    return Outcome(title, process.returncode == 0, output, time.monotonic() - started, cpu)


def _module(title: str, *command: str, cwd: Path = PACK_ROOT) -> Outcome:
    return _run(title, sys.executable, "-m", *command, cwd=cwd)


def _import_layers() -> Outcome:
    lint = shutil.which("lint-imports", path=Path(sys.executable).parent) or "lint-imports"
    return _run("lint-imports", lint, "--no-cache")


def _mypy() -> Outcome:
    # The checkout's name may not be a module's, and mypy then misses errors across packages.
    with tempfile.TemporaryDirectory() as scratch:
        link_folder(PACK_ROOT, Path(scratch, "slipstream"))
        for package in ("comfy", "comfy_execution"):
            link_folder(pinned_copy() / package, Path(scratch, package))
        config = ("--config-file", str(PACK_ROOT / "pyproject.toml"))
        return _module("mypy", "mypy", *config, "-p", "slipstream", cwd=Path(scratch))


def _on_newest_front_end(tests: str) -> Outcome:
    with tempfile.TemporaryDirectory() as scratch:
        install = ("pip", "install", "--no-deps", "--target", scratch, "comfyui-frontend-package")
        if not (installed := _module("newest front end", *install)).passed:
            return installed
        static = Path(scratch, "comfyui_frontend_package", "static")
        return _module("newest front end", "pytest", "-q", tests, f"--front-end={static}")


def _groups(thorough: bool, quick: bool) -> list[Callable[[], Outcome]]:
    """The longest come first, so that the short ones fill in and both cores end together."""
    flags = ["-q", "-p", "no:cacheprovider", f"--durations={SLOWEST}"]
    flags += ["--thorough"] if thorough else []

    def pytest(title: str, *arguments: str) -> Callable[[], Outcome]:
        return partial(_module, title, "pytest", *flags, *arguments)

    linters: list[Callable[[], Outcome]] = [
        _mypy,
        _import_layers,
        partial(_module, "ruff check", "ruff", "check"),
        partial(_module, "ruff format", "ruff", "format", "--check"),
    ]
    if quick:
        learners = ("tests/integration/speed_up", "tests/integration/auto_cache")
        others = ("tests/unit", "tests/integration", *(f"--ignore={path}" for path in learners))
        return [
            pytest("Speed Up and Auto Cache", "-m", "not slow", *learners),
            pytest("the other nodes", "-m", "not slow", *others),
            *linters,
        ]
    fidelity = ("tests/e2e/test_fidelity.py", "tests/e2e/test_profiles.py")
    page, install = "tests/e2e/page", "tests/e2e/test_install.py"
    apart = (f"--ignore={path}" for path in (*fidelity, page, install))
    on_older = ["tests/parity"] if thorough else ["-m", "older_comfyui and not same_hooks"]
    on_second = [] if thorough else ["-m", "second_device"]
    on_cuda = pytest("CUDA", "--device=cuda", "tests/integration", "tests/gpu")
    only_sometimes = [on_cuda] if torch.cuda.is_available() else []
    if thorough:
        only_sometimes.append(partial(_on_newest_front_end, page))
    return [
        *only_sometimes,
        pytest("in process", "tests/integration", "tests/parity", "tests/unit"),
        pytest("page", page),
        pytest("end to end", "tests/e2e", *apart),
        pytest("parallel", "tests/parallel"),
        pytest("cluster", "tests/cluster"),
        pytest("install", install),
        pytest("fidelity", *fidelity),
        *(
            pytest(f"ComfyUI {version}", f"--comfyui={version}", "tests/integration", *on_older)
            for version in PINNED
            if version != DEFAULT_VERSION
        ),
        pytest("second device", "--device=second", "tests/integration", *on_second),
        *linters,
    ]


def _summary(outcomes: list[Outcome], wall_seconds: float) -> str:
    timed = [(found, each.title) for each in outcomes for found in DURATION.finditer(each.output)]
    timed.sort(key=lambda pair: -float(pair[0][1]))
    slowest = [f"{found[0]} ({title})" for found, title in timed[:SLOWEST]]

    def row(title: str, passed: bool, wall: float, cpu: float | None) -> list[str]:
        times = f"{wall:.0f} s", f"{cpu:.0f} s" if cpu else "-"
        return [title, *times, "passed" if passed else "FAILED"]

    rows = [row(o.title, o.passed, o.wall_seconds, o.cpu_seconds) for o in outcomes]
    cpu_seconds = sum(each.cpu_seconds or 0 for each in outcomes)
    rows.append(row("all", all(each.passed for each in outcomes), wall_seconds, cpu_seconds))
    table = markdown_table(["Group", "Wall", "CPU", "Result"], rows)
    return "\n".join(["== The slowest tests", *slowest, "", table, ""])


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["--wine"]:
        script = PACK_ROOT / "tests" / "environments" / "wine.py"
        return subprocess.call([sys.executable, script, *arguments[1:]])
    if arguments not in ([], ["--thorough"], ["--quick"]):
        return subprocess.call([sys.executable, "-m", "pytest", *arguments], cwd=PACK_ROOT)
    started = time.monotonic()
    groups = _groups("--thorough" in arguments, "--quick" in arguments)
    with ThreadPoolExecutor(2) as two_at_a_time:
        outcomes = list(two_at_a_time.map(lambda group: group(), groups))
    print(_summary(outcomes, time.monotonic() - started))
    passed = all(outcome.passed for outcome in outcomes)
    print("All checks passed." if passed else "Some checks FAILED; see above.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
