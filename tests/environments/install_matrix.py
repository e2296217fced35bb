"""Builds real environments, installs the pack into each, and checks that ComfyUI is unharmed.

python tests/environments/install_matrix.py [CASE ...]

It needs each case's Python where uv can find it, and downloads several GB for each torch.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from slipstream.harness.host import PACK_ROOT, pinned_copy

OLD_TORCH = ("torch==2.6.0", "torchvision==0.21.0", "torchaudio==2.6.0")
TORCH = ("torch==2.9.1", "torchvision==0.24.1", "torchaudio==2.9.1")
OLD_LIBRARIES = ("transformers==4.57.3", "diffusers==0.36.0")
CASES = {
    "old-torch": ("3.10", *OLD_TORCH, *OLD_LIBRARIES),
    "old-libraries": ("3.10", *TORCH, *OLD_LIBRARIES),
    "lowest": ("3.10", *TORCH, "transformers==4.57.3", "diffusers==0.38.0", "cache-dit==1.5.0"),
    "new": ("3.13", *TORCH),
}
UV = (sys.executable, "-m", "uv")
ALWAYS_WORK = ("Apply Auto Cache", "Apply TeaCache", "Per-Step Timing")


def run(*command, check=True, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result.stdout


def installed(python):
    listed = json.loads(run(python, "-m", "pip", "list", "--format=json"))
    return {package["name"].lower().replace("_", "-"): package["version"] for package in listed}


def line_by_line(python, pack):
    """As ComfyUI-Manager does, with uv, which is the quicker to replace a package."""
    for line in (pack / "requirements.txt").read_text().splitlines():
        run(*UV, "pip", "install", "--python", python, line)


def by_the_readme(python, pack):
    """The last command may refuse, where cache-dit does not fit."""
    readme = (
        (pack / "README.md").read_text(encoding="utf-8").split("## Install")[1].split("\n## ")[0]
    )
    commands = re.findall(r"^python (-m pip .*)$", readme, re.MULTILINE)
    assert commands
    for command in commands:
        arguments, _, target = command.partition(" > ")
        printed = run(
            python, *shlex.split(arguments), cwd=pack.parent, check="cache-dit" not in command
        )
        if target:
            (pack.parent / target).write_text(printed)


def by_the_messages(python, outcomes):
    """Runs the commands that the nodes give."""
    for message in outcomes.values():
        if "and run:\n" in message:
            command = shlex.split(message.split("and run:\n")[1])
            assert Path(command[0]) == python
            run(*command)


def probe(python, comfyui, pack, with_workers):
    script = [Path(__file__).with_name("probe.py"), comfyui, pack, *["workers"] * with_workers]
    printed = run(python, *script, cwd=pack.parent)
    outcomes = json.loads(printed.split("OUTCOMES")[1])
    for node, outcome in outcomes.items():
        explains = node not in ALWAYS_WORK and outcome.startswith(f"RuntimeError: {node} needs")
        assert outcome == "works" or explains, f"{node}: {outcome}"
    return outcomes


def check_installs(python, comfyui, folder, without_workers=()):
    """The outcomes after each way of installing. Only a node's own command may move diffusers."""
    ignore = shutil.ignore_patterns(".*", "tests", "*.safetensors", "__pycache__")
    pack = shutil.copytree(PACK_ROOT, folder / "custom_nodes" / "slipstream", ignore=ignore)
    before, found = installed(python), {}
    stages = {
        "nothing": lambda: None,
        "line by line": lambda: line_by_line(python, pack),
        "README": lambda: by_the_readme(python, pack),
        "messages": lambda: by_the_messages(python, found["README"]),
    }
    for stage, install in stages.items():
        install()
        after = installed(python)
        changed = {name for name in before if after.get(name) != before[name]}
        assert changed <= ({"diffusers", "safetensors"} if stage == "messages" else set()), changed
        found[stage] = probe(python, comfyui, pack, stage not in without_workers)
    return found


def build(case, comfyui, folder):
    version, *packages = CASES[case]
    run(*UV, "venv", "--seed", "--python", version, folder / "env")
    python = folder / "env" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    lines = (comfyui / "requirements.txt").read_text().splitlines()
    # The front end and its templates are large, and no node imports them.
    own = [line for line in lines if line and not line.startswith(("#", "comfyui-"))]
    run(*UV, "pip", "install", "--python", python, *packages, *own)
    for triton in (folder / "env").glob("lib/*/site-packages/triton"):
        shutil.rmtree(triton)  # an old one needs a GPU to import
    return python


def main(cases):
    comfyui = pinned_copy()
    for case in cases or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            python = build(case, comfyui, Path(scratch))
            found, versions = check_installs(python, comfyui, Path(scratch)), installed(python)
        shown = ("torch", "transformers", "diffusers", "cache-dit")
        print(f"{case}: Python {CASES[case][0]},", *(f"{n} {versions.get(n)}" for n in shown))
        for stage, outcomes in found.items():
            problems = [text.split(". ")[0] for text in outcomes.values() if text != "works"]
            print(f"  {stage}:", "; ".join(problems) or "every node works", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
