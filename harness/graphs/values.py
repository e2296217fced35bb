"""Values such as seeds, wherever in a graph they are typed in."""

import copy
import re

from ..api.client import Prompt
from ..errors import HarnessError
from .edits import is_link

# The inputs through which primitives, switches and math nodes pass a value on.
PASSES_ON = re.compile(r"value|int|number|on_true|on_false|values\.\w+|any_\d+")


def sources(prompt: Prompt, names: tuple[str, ...], kind: type) -> set[tuple[str, str]]:
    """Finds the node and input at which each value of these names is typed in, following links."""
    pending = [(key, name) for key in prompt for name in names]
    seen: set[tuple[str, str]] = set()
    while pending:
        key, name = place = pending.pop()
        value = prompt[key]["inputs"].get(name)
        if place not in seen and is_link(value) and value[0] in prompt:
            inputs = prompt[value[0]]["inputs"]
            pending += [(value[0], name) for name in inputs if PASSES_ON.fullmatch(name)]
        seen.add(place)
    return {(key, name) for key, name in seen if type(prompt[key]["inputs"].get(name)) is kind}


def reseeded(prompt: Prompt, offset: int) -> Prompt:
    prompt = copy.deepcopy(prompt)
    seeds = sources(prompt, ("seed", "noise_seed"), int)
    if offset and not seeds:
        raise HarnessError("The workflow has no seed or noise_seed value to vary. Pass --seeds 1.")
    for key, name in seeds:
        prompt[key]["inputs"][name] += offset
    return prompt
