"""Lets Speed Up finish learning, so that no measured run depends on the runs before it."""

import copy
import json
from pathlib import Path

from ..api.client import Prompt
from ..console import say
from ..errors import HarnessError
from ..graphs.values import reseeded
from ..runner import RESULT_FILE
from .servers import Servers, Task, hash_of

NODE, LEARNING = "SlipstreamSpeedUp", "learning"
FIRST_SEED_OFFSET = 1000
MOST_QUEUES = 40  # On a cluster, each server learns by itself until one of them has settled.


def settled(servers: Servers, prompt: Prompt, timeout: float, folder: Path) -> Prompt:
    """Returns the prompt with a plan in each Speed Up, which is learned on seeds of its own."""
    if all(node["class_type"] != NODE for node in prompt.values()):
        return prompt
    folder /= hash_of(prompt)
    for queue in range(MOST_QUEUES):
        say(f"Letting Speed Up learn: queue {queue + 1}")
        servers.run(Task(reseeded(prompt, FIRST_SEED_OFFSET + queue), timeout), folder / str(queue))
        runs = json.loads((folder / str(queue) / RESULT_FILE).read_bytes())["runs"]
        reports = [
            (run["cache_node"], run["cache"]) for run in runs if "state" in (run["cache"] or ())
        ]
        learning = [report for _, report in reports if report["state"] == "learning"]
        if failed := [each["message"] for each in learning if "learning, " not in each["message"]]:
            raise HarnessError(failed[0])
        if not learning:
            prompt = copy.deepcopy(prompt)
            for node, report in reports:  # A node's last report has the plans of all its samplers.
                if node in prompt and report["plan"] and report["state"] != "pinned":
                    prompt[node]["inputs"]["plan"] = report["plan"].replace("pinned:", "carried:")
            return prompt
    raise HarnessError(f"Speed Up has not settled in {MOST_QUEUES} queues.")
