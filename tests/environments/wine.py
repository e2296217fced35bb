"""Runs the unit and integration tests, and a few parallel ones, on Windows' Python under Wine.

    python harness/bootstrap.py test --wine [arguments for pytest, in place of those tests]

The pack, ComfyUI and the temporary files are in a folder whose name has a space and an accent.
This shows Windows' paths, code page, file sharing, processes and gloo. It has no CUDA.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from slipstream.harness.host import PACK_ROOT, cache_folder, pinned_copy
from slipstream.harness.links import copy_folder

TESTS = (
    *("tests/unit", "tests/integration", "tests/parallel/test_mistakes.py"),
    "tests/e2e/test_measure_fidelity.py::test_it_agrees_with_compare",  # It starts a real server.
)
PROGRAMS = ("wine", "micromamba", "x86_64-w64-mingw32-ld")
ROOT = cache_folder() / "wine"
PYTHON, WORK = ROOT / "python", ROOT / "Zoë's folder"
# Wine's own C runtime lacks functions that numpy calls.
NATIVE = "ucrtbase,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait,vcruntime140,vcruntime140_1"
ENVIRONMENT = os.environ | {
    "WINEPREFIX": str(ROOT / "prefix"),
    "WINEDEBUG": "-all",
    "WINEPATH": f"Z:{PYTHON};Z:{PYTHON}/Library/bin",
    "WINEDLLOVERRIDES": f"winedbg.exe=d;{NATIVE},vcomp140=n,b",
    "KMP_AFFINITY": "disabled",  # Wine cannot tell Intel's OpenMP the processor's topology.
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": f"Z:{WORK}",
    "SLIPSTREAM_CACHE": f"Z:{WORK}",
}


def run(*command, **options):
    words = list(map(str, command))
    subprocess.run(words, check=True, env=ENVIRONMENT, stdin=subprocess.DEVNULL, **options)


def install():
    shutil.rmtree(ROOT, ignore_errors=True)
    conda = ("--platform", "win-64", "-c", "conda-forge", "python=3.12")
    run("micromamba", "create", "-q", "-y", "-p", PYTHON, *conda)
    (PYTHON / "DLLs" / "_wmi.pyd").unlink()  # It aborts under Wine, and Python does without.
    run(sys.executable, "-m", "pip", "install", "-q", "--target", ROOT / "uv", "uv")
    run(
        *(ROOT / "uv" / "bin" / "uv", "pip", "install", "-q", "--system-certs"),
        *("--python-platform", "windows", "--python-version", "3.12", "--python", sys.executable),
        *("--target", PYTHON / "Lib" / "site-packages", "pytest", "hypothesis"),
        *("--requirement", PACK_ROOT / "pyproject.toml", "--extra", "host"),
    )
    run("wine", "reg", "add", r"HKCU\Software\Wine", "/v", "Version", "/d", "win10", "/f")
    # Wheels that are written in Rust call this function, which Wine 8 has under an older name.
    exports = ROOT / "bcryptprimitives.def"
    exports.write_text("LIBRARY bcryptprimitives\nEXPORTS ProcessPrng=advapi32.SystemFunction036\n")
    library = ROOT / "prefix/drive_c/windows/system32/bcryptprimitives.dll"
    run(PROGRAMS[2], "--shared", "-e", "0", "-o", library, exports)


def main(arguments):
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        packages = "Debian has them in wine, wine64 and binutils-mingw-w64-x86-64"
        sys.exit(f"{', '.join(missing)} must be on PATH. Apart from micromamba, {packages}.")
    stamp, wanted = ROOT / "installed", (PACK_ROOT / "pyproject.toml").read_bytes()
    if not stamp.exists() or stamp.read_bytes() != wanted:
        install()
        stamp.write_bytes(wanted)
    shutil.rmtree(WORK, ignore_errors=True)
    copy_folder(PACK_ROOT, WORK / "slipstream")
    shutil.copytree(pinned_copy(), WORK / pinned_copy().name)
    (WORK / "temp").mkdir()
    # Wine takes the temporary folder from its registry, and not from our environment.
    for name in ("TEMP", "TMP"):
        temp = "Z:" + str(WORK / "temp").replace("/", "\\")
        run("wine", "reg", "add", r"HKCU\Environment", "/v", name, "/d", temp, "/f")
    run("wineserver", "--wait")
    pytest = ["wine", str(PYTHON / "python.exe"), "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    # Windows' Python refuses some of the handles that Wine makes of files, but no pipe.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command, folder = [*pytest, *(arguments or TESTS)], Path(WORK, "slipstream")
    with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, **pipes) as process:
        while text := process.stdout.read1():
            print(text.decode("cp1252", "replace"), end="", flush=True)
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
