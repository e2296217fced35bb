"""One run of a workflow, collected into a folder. docs/report-format.md describes run.json."""

import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from itertools import count
from pathlib import Path, PureWindowsPath
from typing import Any

from ..runtime.reporting.formats import NEWEST, RUN
from .api.client import Client, Execution, Listener, Prompt
from .api.stages import stage_times
from .console import say
from .errors import HarnessError
from .graphs.edits import salted
from .workflow import check_installed

RESULT_FILE, PROFILES = "run.json", "profiles"
DEFAULT_TIMEOUT = 3600.0


def run_prompt(
    client: Client,
    prompt: Prompt,
    folder: Path,
    timeout: float = DEFAULT_TIMEOUT,
    listener: Listener | None = None,
    every_node: bool = True,
    may_hold_files: bool = False,
) -> dict[str, Any]:
    """Runs `prompt`, saves its files and run.json in `folder`, and returns that.

    Without `every_node`, ComfyUI may reuse earlier results, such as loaded models.
    """
    (check_writable if may_hold_files else check_unused)(folder)
    check_installed(prompt, client.object_info)
    execution = client.execute(
        salted(prompt, uuid.uuid4().hex) if every_node else prompt, timeout, listener
    )
    folder.mkdir(parents=True, exist_ok=True)
    result: dict[str, Any] = {
        "format": RUN,
        "version": NEWEST[RUN],
        "prompt_id": execution.prompt_id,
        "comfyui": client.system["system"].get("comfyui_version"),
        "total_ms": round((execution.events[-1].seconds - execution.events[0].seconds) * 1000, 3),
        "stages_ms": stage_times(execution.events, prompt, client.object_info),
        "runs": [event.data["run"] for event in execution.events if event.kind == "slipstream.run"],
        "encode_caches": _encode_tallies(execution),
        "outputs": list(_collect(client, execution, folder)),
        "prompt": prompt,
    }
    _keep_profiles(client, result["runs"], folder / PROFILES)
    text = json.dumps(result, indent=1, ensure_ascii=False)
    # Whole or not at all: a sweep takes this file as the sign of a finished trial.
    partial = folder / f"{RESULT_FILE}.partial"
    partial.write_text(text, encoding="utf-8")
    partial.replace(folder / RESULT_FILE)
    return result


def warm_up(client: Client, prompt: Prompt, timeout: float) -> None:
    """Runs the prompt unmeasured, so that the next run does not pay for imports and first reads."""
    say("Warming up")
    with tempfile.TemporaryDirectory() as scratch:
        run_prompt(client, prompt, Path(scratch), timeout)


def work(run: dict[str, Any]) -> int:
    """Counts the blocks that a sampler ran or, where they cannot be seen, its model calls."""
    return int(run["blocks_run"] or run["calls"] - run["calls_reused"])


def _keep_profiles(client: Client, runs: list[dict[str, Any]], folder: Path) -> None:
    """Downloads the profiles that the runs learned, since the server's folder may be temporary."""
    reports = (run["learning"] for run in runs if run.get("learning"))
    for name in {report["name"] for report in reports if report["pictures"]}:
        folder.mkdir(exist_ok=True)
        (folder / f"{PureWindowsPath(name).name}.json").write_bytes(client.profile(name))


def _encode_tallies(execution: Execution) -> list[dict[str, Any]]:
    sent = (event.data["run"] for event in execution.events if event.kind == "slipstream.encode")
    return list({(tally["node"], tally["encoder"]): tally for tally in sent}.values())  # the last


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise HarnessError(f"{folder} is not an empty folder. Choose another with --output.")
    check_writable(folder)


def check_writable(folder: Path) -> None:
    """Raises if `folder` is not writable. Call it before sampling, or the outputs would be lost."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryDirectory(dir=existing) as scratch:
            Path(scratch, folder.absolute().relative_to(existing.absolute()).name).mkdir(
                exist_ok=True
            )
    except OSError as error:
        raise HarnessError(
            f"Cannot write to {folder}: {error.strerror}. Choose another with --output."
        ) from error


def unused_folder(parent: Path, name: str) -> Path:
    return next(path for i in count(1) if not (path := parent / f"{name}-{i}").exists())


def _collect(client: Client, execution: Execution, folder: Path) -> Iterator[dict[str, str]]:
    for node_id, output in sorted(execution.outputs.items()):
        items = (item for value in output.values() if isinstance(value, list) for item in value)
        for index, file in enumerate(i for i in items if isinstance(i, dict) and "filename" in i):
            # The name comes from the server, and has to be safe in any folder on any system.
            name = re.sub(r"[^\w.-]", "_", f"{node_id}-{index}-{file['filename'][-60:]}")
            client.download(file, folder / name)
            yield {"node": node_id, "file": name}
