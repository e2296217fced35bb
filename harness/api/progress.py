"""A run's progress on standard error: one line a node, with its steps counted in place."""

import sys
from typing import Any

from ..console import say
from .client import Prompt
from .messages import node_label


def show_progress(prompt: Prompt, kind: str, data: dict[str, Any]) -> None:
    if kind == "executing" and data.get("node") is not None:
        say(f"Running {node_label(data['node'], prompt)}")
    elif kind == "progress":
        done, total = data["value"], data["max"]
        if sys.stderr.isatty():
            end = "\n" if done >= total else "\r"
            print(f"  step {done}/{total}", end=end, file=sys.stderr, flush=True)
        elif done >= total or done % max(1, total // 4) == 0:
            say(f"  step {done}/{total}")
