"""Changes to a prompt. Each returns a new prompt."""

import copy
import json
from collections.abc import Collection, Iterable
from typing import Any

from ...nodes.other_packs.old_nodes import OLD_NODES
from ...nodes.wiring import feeding as feeding
from ...nodes.wiring import is_link
from ...runtime.options import ROLE
from ..api.client import Prompt
from ..api.messages import node_label
from ..errors import HarnessError


def overridden(prompt: Prompt, overrides: Iterable[str], object_info: dict[str, Any]) -> Prompt:
    """Applies each NODE.INPUT=VALUE, where NODE is an id, a title or a class."""
    prompt = copy.deepcopy(prompt)
    for override in overrides:
        target, equals, text = override.partition("=")
        name, dot, field = target.rpartition(".")
        if not (equals and dot):
            raise HarnessError(f"--set {override!r} is not of the form NODE.INPUT=VALUE.")
        for node_id in _named(prompt, name):
            node = prompt[node_id]
            schema = object_info.get(node["class_type"], {}).get("input", {})
            declared = {**schema.get("required", {}), **schema.get("optional", {})}
            if field not in declared and field not in node["inputs"]:
                raise HarnessError(
                    f"--set: {node_label(node_id, prompt)} has no input {field!r}. "
                    f"It has: {', '.join(declared or node['inputs'])}."
                )
            node["inputs"][field] = _value(text, declared.get(field, [None])[0], override)
    return prompt


def _named(prompt: Prompt, name: str) -> list[str]:
    if name in prompt:
        return [name]
    found = [
        node_id
        for node_id, node in prompt.items()
        if name in (node["class_type"], node.get("_meta", {}).get("title"))
    ]
    if not found:
        known = ", ".join(node_label(node_id, prompt) for node_id in prompt)
        raise HarnessError(
            f"--set: no node has the id, title or class {name!r}. There are: {known}."
        )
    return found


def _value(text: str, kind: Any, override: str) -> Any:
    if kind == "STRING":
        return text
    try:
        value = json.loads(text.lower() if kind == "BOOLEAN" else text)  # Excel writes TRUE.
    except ValueError:
        value = text
    # ComfyUI would take 2.7 as 2, and "False" as true.
    expected = {"INT": (int,), "FLOAT": (int, float), "BOOLEAN": (bool,)}.get(str(kind))
    if expected and type(value) not in expected:
        example = {"INT": "a whole number", "FLOAT": "a number", "BOOLEAN": "true or false"}[kind]
        raise HarnessError(f"--set {override!r}: the value must be {example}.")
    return value


def classes_with(object_info: dict[str, Any], *roles: str) -> set[str]:
    """Returns the nodes whose methods say that they have one of these roles, such as "lossy"."""

    def role_of(name: str) -> str | None:
        schema = object_info.get(OLD_NODES[name].new_id if name in OLD_NODES else name, {})
        _, *options = schema.get("input", {}).get("required", {}).get("model") or [None]
        return options[0].get(ROLE) if options else None

    if "SlipstreamStepTiming" in object_info and not role_of("SlipstreamStepTiming"):
        raise HarnessError("The server has an older Slipstream than this command. Update it.")
    return {name for name in (*object_info, *OLD_NODES) if role_of(name) in roles}


def without_lossy(prompt: Prompt, object_info: dict[str, Any]) -> Prompt:
    return bypassed(prompt, classes_with(object_info, "lossy"))


def bypassed(prompt: Prompt, classes: Collection[str]) -> Prompt:
    """Takes out the MODEL-to-MODEL nodes of these classes, as Bypass does in the page."""
    gone = {key: node for key, node in prompt.items() if node["class_type"] in classes}
    prompt = {key: copy.deepcopy(node) for key, node in prompt.items() if key not in gone}
    for node in prompt.values():
        for name, value in node["inputs"].items():
            for _ in gone:
                if is_link(value) and value[0] in gone:
                    node["inputs"][name] = value = gone[value[0]]["inputs"].get("model")
    return prompt


def salted(prompt: Prompt, salt: str) -> Prompt:
    """Makes every node run again: ComfyUI's cache key holds even inputs that a node ignores."""
    return {
        key: {**node, "inputs": {**node["inputs"], "slipstream_salt": salt}}
        for key, node in prompt.items()
    }
