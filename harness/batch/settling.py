"""Lets Speed Up learn on seeds of its own, and pins the result.

No measured run then depends on the runs before it, or pays for a check.
"""

import copy
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...nodes.wiring import SPEED_UP, Wiring
from ...runtime.options import CARRIED, PINNED
from ..api.client import Prompt
from ..console import say
from ..errors import HarnessError
from ..graphs.values import reseeded
from ..runner import RESULT_FILE
from .servers import Servers, Task, hash_of

LEARNING, MEASURE = "learning", "SlipstreamMeasureFidelity"
FIRST_SEED_OFFSET = 1000
FREE_INPUTS = (
    "seed",
    "noise_seed",
    "text",
    "prompt",
    "clip_l",
    "t5xxl",
    "image",
    "filename_prefix",
)
MOST_QUEUES, MOST_CASES = 8, 12  # It learns from no more than these.


@dataclass(frozen=True)
class Settled:
    prompts: list[Prompt]  # Each is pinned as far as its samplers were seen to run.
    plan: str = ""  # It is the carried form.
    is_whole: bool = False  # The plan has a pin for every sampler of every prompt.
    last: tuple[dict[str, Any], ...] = ()  # They are Speed Up's reports from the last queue.
    warnings: tuple[str, ...] = ()
    folders: tuple[Path, ...] = ()  # They hold the queues that it learned from.


def speed_up_reports(result: dict[str, Any]) -> list[dict[str, Any]]:
    return [run["cache"] for run in result["runs"] if "state" in (run["cache"] or ())]


def unpinned(prompt: Prompt) -> dict[str, str]:
    """Returns the plan of each Speed Up that may be given another."""
    own = ((key, node["inputs"]) for key, node in prompt.items() if node["class_type"] == SPEED_UP)
    plans = {key: inputs.get("plan", "") for key, inputs in own}
    return {k: v.strip() for k, v in plans.items() if isinstance(v, str) and PINNED not in v}


def with_plan(prompt: Prompt, plan: str, pinned: Collection[str] = ()) -> Prompt:
    prompt = copy.deepcopy(prompt)
    for key in unpinned(prompt):
        prompt[key]["inputs"]["plan"] = plan.replace(CARRIED, PINNED) if key in pinned else plan
    return prompt


def settled(servers: Servers, prompts: list[Prompt], timeout: float, folder: Path) -> Settled:
    """Learns from the `prompts` in turn. A plan that a lone one has, and that fits, stays."""
    given, plan, warnings, folders = set(unpinned(prompts[0]).values()), "", [], list[Path]()
    cases, ran, reports = prompts[:: -(-len(prompts) // MOST_CASES)], dict[str, set[str]](), []
    for queue in range(max(MOST_QUEUES, len(cases)) if given else 0):
        say(f"Letting Speed Up learn: queue {queue + 1}")
        folders.append(folder / hash_of(prompt := cases[queue % len(cases)]) / str(queue))
        # The plan takes what was learned to whichever server runs the next queue.
        own = reseeded(with_plan(prompt, plan) if plan else prompt, FIRST_SEED_OFFSET + queue)
        servers.run(Task(_measured(own) if len(cases) > 1 else own, timeout), folders[-1])
        result = json.loads((folders[-1] / RESULT_FILE).read_bytes())
        reports = speed_up_reports(result)
        if any(each["state"] == "off" for each in reports):
            return Settled(prompts)  # A pin would be an error for that sampler.
        failed = [each["cannot_learn"] for each in reports if each["cannot_learn"]]
        if failed and not plan:  # Later on, one hard picture does not undo what was learned.
            raise HarnessError(f"Speed Up learned nothing, because {failed[0]}.")
        ran.setdefault(_settings_of(prompt), set()).update(
            r["display_node"] for r in result["runs"]
        )
        fits = [each["plan_fits"] for each in reports] if queue == 0 else [None]
        if fits and all(fits) and len(given) == len(cases) == 1:
            plan = given.pop()
            break
        if False in fits:
            warnings.append("Speed Up: its plan is of other settings, so a new worker must learn.")
        plan = next(filter(None, (each["carried_plan"] for each in reversed(reports))), plan)
        if queue + 1 >= len(cases) and not any(each["checks_next"] for each in reports):
            break
    if not plan:
        return Settled(prompts, folders=tuple(folders))
    seen = [_seen(each, ran.get(_settings_of(each), set()), servers) for each in prompts]
    pinned = [with_plan(each, plan, own) for each, own in zip(prompts, seen, strict=True)]
    is_whole = not any(map(unpinned, pinned))
    return Settled(pinned, plan, is_whole, tuple(reports), tuple(warnings), tuple(folders))


def _measured(prompt: Prompt) -> Prompt:
    """Measure Fidelity gives Speed Up a score for every picture, and so for every case."""
    for key in unpinned(prompt):
        inputs = prompt[key]["inputs"]
        measure = {name: inputs[name] for name in ("model", "vae")}
        prompt[f"{key}-measure"] = {"class_type": MEASURE, "inputs": measure}
        inputs["model"] = [f"{key}-measure", 0]
    return prompt


def _settings_of(prompt: Prompt) -> str:
    """A pin for one prompt serves any other that differs only in these inputs."""
    inputs = ((key, item) for key, node in prompt.items() for item in node["inputs"].items())
    return repr([(key, item) for key, item in inputs if item[0] not in FREE_INPUTS])


def _seen(prompt: Prompt, ran: set[str], servers: Servers) -> list[str]:
    """Lists the Speed Ups whose samplers have all run. A switch or a detailer may leave one out."""
    wiring = Wiring(prompt, servers.object_info)
    return [key for key in unpinned(prompt) if wiring.samplers_of(key) <= ran]
