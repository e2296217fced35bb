"""Lets Speed Up learn on seeds of its own, and pins the result.

No measured run then depends on the runs before it, or pays for a check.
"""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...nodes.wiring import SPEED_UP
from ..api.client import Prompt
from ..console import say
from ..errors import HarnessError
from ..graphs.values import reseeded
from ..runner import RESULT_FILE
from .servers import Servers, Task, hash_of

LEARNING, PINNED, CARRIED = "learning", "pinned:", "carried:"
FIRST_SEED_OFFSET = 1000
MOST_QUEUES = 8


@dataclass(frozen=True)
class Settled:
    pinned: Prompt
    plan: str = ""  # It is the carried form.
    warnings: tuple[str, ...] = ()
    folders: tuple[Path, ...] = ()  # They hold the queues that it learned from.


def speed_up_reports(result: dict[str, Any]) -> list[dict[str, Any]]:
    return [run["cache"] for run in result["runs"] if "state" in (run["cache"] or ())]


def unpinned(prompt: Prompt) -> dict[str, str]:
    """Returns the plan of each Speed Up that may be given another."""
    own = ((key, node["inputs"]) for key, node in prompt.items() if node["class_type"] == SPEED_UP)
    plans = {key: inputs.get("plan", "") for key, inputs in own}
    return {k: v.strip() for k, v in plans.items() if isinstance(v, str) and PINNED not in v}


def with_plan(prompt: Prompt, plan: str) -> Prompt:
    prompt = copy.deepcopy(prompt)
    for key in unpinned(prompt):
        prompt[key]["inputs"]["plan"] = plan
    return prompt


def settled(servers: Servers, prompt: Prompt, timeout: float, folder: Path) -> Settled:
    """A plan that the workflow has, and that fits, is pinned as it is."""
    given, plan, warnings, folders = set(unpinned(prompt).values()), "", list[str](), list[Path]()
    for queue in range(MOST_QUEUES if given else 0):
        say(f"Letting Speed Up learn: queue {queue + 1}")
        folders.append(folder / hash_of(prompt) / str(queue))
        # The plan takes what was learned to whichever server runs the next queue.
        own = reseeded(with_plan(prompt, plan) if plan else prompt, FIRST_SEED_OFFSET + queue)
        servers.run(Task(own, timeout), folders[-1])
        reports = speed_up_reports(json.loads((folders[-1] / RESULT_FILE).read_bytes()))
        if any(each["state"] == "off" for each in reports):
            return Settled(prompt)  # A pin would be an error for that sampler.
        if failed := [each["cannot_learn"] for each in reports if each["cannot_learn"]]:
            raise HarnessError(f"Speed Up learned nothing, because {failed[0]}.")
        fits = [each["plan_fits"] for each in reports] if queue == 0 else [None]
        if fits and all(fits) and len(given) == 1:
            plan = given.pop()
            break
        if False in fits:
            warnings.append("Speed Up: its plan is of other settings, so a new worker must learn.")
        plan = next((each["carried_plan"] for each in reversed(reports)), plan)
        if not any(each["checks_next"] for each in reports):
            break
    pinned = with_plan(prompt, plan.replace(CARRIED, PINNED)) if plan else prompt
    return Settled(pinned, plan, tuple(warnings), tuple(folders))
