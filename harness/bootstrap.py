"""Sets up .venv from a fresh clone, with nothing but Python, and runs the demo or the tests.

python harness/bootstrap.py demo [options of `slipstream demo`]
python harness/bootstrap.py test [--quick, --thorough, or arguments for pytest]
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
EXTRAS = {"demo": "host", "test": "host,test"}


def install(extras: str) -> None:
    stamp = ENVIRONMENT / f"installed-{extras}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if any(found.read_text() == wanted for found in ENVIRONMENT.glob(f"{stamp.name}*")):
        return
    print(f"Installing into {ENVIRONMENT}; torch makes this take a few minutes.", flush=True)
    venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet", "--no-compile", "-e", f".[{extras}]"]
    if subprocess.call(pip, cwd=ROOT):
        sys.exit(
            "The installation failed; pip's message is above. Run the command again to resume."
        )
    stamp.write_text(wanted)


def main() -> int:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("Slipstream needs Python 3.10 or newer.")
    if len(sys.argv) < 2 or sys.argv[1] not in EXTRAS:
        sys.exit(__doc__)
    task, arguments = sys.argv[1], sys.argv[2:]
    install(EXTRAS[task])
    module = ["slipstream.harness.cli", "demo"] if task == "demo" else ["slipstream.harness.checks"]
    # pip compiled nothing. With this set, every server and worker would compile torch again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    return subprocess.call([str(PYTHON), "-m", *module, *arguments])


if __name__ == "__main__":
    sys.exit(main())
