"""Everything that CI runs: ruff, mypy, the tests, and the in-process tests on the older ComfyUI."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .host import DEFAULT_VERSION, PACK_ROOT, PINNED
from .links import link_folder


def _passes(*command: str, cwd: Path = PACK_ROOT) -> bool:
    print(f"\n== {' '.join(command)}", flush=True)
    environment = {**os.environ, "MYPY_CACHE_DIR": str(PACK_ROOT / ".mypy_cache")}
    return subprocess.call([sys.executable, "-m", *command], cwd=cwd, env=environment) == 0


def _mypy_passes() -> bool:
    # The checkout's name may not be a module's, and mypy then misses errors across packages.
    with tempfile.TemporaryDirectory() as scratch:
        link_folder(PACK_ROOT, Path(scratch, "slipstream"))
        config = str(PACK_ROOT / "pyproject.toml")
        return _passes("mypy", "--config-file", config, "-p", "slipstream", cwd=Path(scratch))


def main(arguments: list[str]) -> int:
    if arguments:
        return int(not _passes("pytest", *arguments))
    results = [_passes("ruff", "check"), _passes("ruff", "format", "--check"), _mypy_passes()]
    for version in sorted(PINNED.keys() - {DEFAULT_VERSION}):
        results.append(
            _passes("pytest", "-q", f"--comfyui={version}", "tests/integration", "tests/parity")
        )
    results.append(_passes("pytest", "-q"))
    print("All checks passed." if all(results) else "Some checks FAILED; see above.")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
