"""Packs what a GPU machine with no network lacks for `slipstream selftest`.

Run it where the tests are installed. It needs pip's index, for the other machine's wheels.
"""

import argparse
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..console import say
from ..host import PACK_ROOT, pinned_copy

LARGEST_BYTES = 64 * 2**20  # It holds for the archive and the repository's files together.
# The self-test imports these, itself or through ComfyUI's sampling and loading code.
NEEDED = (
    *("torch", "torchvision", "torchaudio", "torchsde", "transformers", "sentencepiece", "einops"),
    *("scipy", "av", "comfy-kitchen", "comfy-aimdo", "psutil", "pydantic", "platformdirs"),
    *("cache-dit", "diffusers", "cachetools", "xxhash", "aiohttp"),
)
UNUSED_FOLDERS = {"__pycache__", "tests", "tests-unit", "blueprints", "comfy_api_nodes"}
PLATFORMS = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 29)]
# Its GPU kernels would not fit, and ComfyUI falls back on its plain torch code.
PURE_PYTHON = ("comfy-kitchen",)
START = """\
#!/bin/sh
# Run this in the repository's root. Its arguments go to `slipstream selftest`.
here=$(cd "$(dirname "$0")" && pwd)
ln -sfn "$PWD" "$here/site/slipstream"
export PYTHONPATH="$here/site"
exec "${PYTHON:-python3}" -P -m slipstream.harness.cli selftest --comfyui "$here/ComfyUI" "$@"
"""


def missing(present: Iterable[str]) -> dict[str, str]:
    """Returns the version here of each needed package, or need of one, that is not `present`."""
    seen, pending, found = set(map(canonicalize_name, present)), list(NEEDED), {}
    while pending:
        if (name := canonicalize_name(pending.pop())) not in seen:
            seen.add(name)
            found[str(name)] = metadata.version(name)
            needs = map(Requirement, metadata.requires(name) or ())
            pending += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    return found


def pack(present: Iterable[str], python: str, archive: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        site, start = Path(scratch, "site"), Path(scratch, "selftest.sh")
        site.mkdir()
        start.write_text(START, encoding="utf-8")
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
        install += ["--only-binary=:all:", f"--python-version={python}", f"--target={site}"]
        for name, version in missing(present).items():
            say(f"Adding {name} {version}")
            platforms = ["--platform=any"] if name in PURE_PYTHON else PLATFORMS
            subprocess.run([*install, *platforms, f"{name}=={version}"], check=True)
        say("Compressing")
        with tarfile.open(archive, "w:xz") as tar:  # Wheels, which are zip files, would not fit.
            tar.add(pinned_copy(), "ComfyUI", filter=_if_used)
            tar.add(site, site.name)
            tar.add(start, start.name)


def _if_used(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if UNUSED_FOLDERS & set(member.name.split("/")) else member


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", type=Path, help="the other machine's `pip freeze`")
    parser.add_argument("python", help="its Python's version, such as 3.12")
    parser.add_argument("archive", type=Path, help="the .tar.xz file to write")
    flags = parser.parse_args()
    names = re.findall(r"^[\w.-]+", flags.packages.read_text(encoding="utf-8-sig"), re.MULTILINE)
    if "torch" not in names:
        parser.error(f"{flags.packages} does not list torch, which is too large to pack.")
    pack(names, flags.python, flags.archive)
    files = subprocess.check_output(["git", "ls-files", "-z"], cwd=PACK_ROOT, text=True).split("\0")
    paths = [flags.archive, *(PACK_ROOT / name for name in files)]
    total = sum(path.stat().st_size for path in paths if path.is_file())
    print(f"With the repository it is {total / 2**20:.1f} MiB, of {LARGEST_BYTES / 2**20:.0f}.")
    return int(total > LARGEST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
