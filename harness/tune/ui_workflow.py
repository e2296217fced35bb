"""Makes a variant's change in a workflow's UI format, and leaves all else as it was saved."""

import copy

from ..api.client import Prompt
from ..errors import HarnessError
from ..graphs.conversion import BYPASS, Json, converted
from ..graphs.edits import is_link
from ..graphs.speeding_up import sped_up, with_value
from ..graphs.ui_edits import Editor, changed_values, nodes_of, set_values
from .variants import SPEED_UP, Variant, applied, every_cache, uncached


def with_variant(workflow: Json, variant: Variant, object_info: Json) -> Json:
    # Without the demo's own node, which the user's ComfyUI lacks.
    info = {kind: schema for kind, schema in object_info.items() if kind != "DemoInputCopy"}
    workflow = copy.deepcopy(workflow)
    before, caches = uncached(_prompt(workflow, info), info), every_cache(info)
    wanted = applied(before, variant, info)
    for node in nodes_of(workflow):
        if node["type"] in caches and not node.get("mode"):
            node["mode"] = BYPASS
    if variant.method == SPEED_UP:
        workflow = sped_up(workflow, info, variant.settings["fidelity"])
        return with_value(workflow, info, "plan", variant.plan)
    set_values(workflow, changed_values(before, wanted), info)
    added = {key: node for key, node in wanted.items() if key not in before}
    editor, done = Editor(workflow, info), set[int]()  # A subgraph's instances share its nodes.
    for key in before:
        source = wanted[key]["inputs"].get("model")
        if is_link(source) and source[0] in added and id(editor.node(key)) not in done:
            new = added[source[0]]
            editor.put_before(key, "model", editor.add(key, new["class_type"], new["inputs"]))
            done.add(id(editor.node(key)))
    if structure_of(_prompt(workflow, info)) != structure_of(wanted):
        raise HarnessError("the change cannot be made in it without changing something else")
    return workflow


def _prompt(workflow: Json, info: Json) -> Prompt:
    return converted(workflow, info, draw_wildcards=False)


def structure_of(prompt: Prompt) -> list[int]:
    """Returns hashes that are equal for prompts that differ only in their nodes' ids and titles."""
    hashes: dict[str, int] = {}

    def of(key: str) -> int:
        if key not in hashes:
            node = prompt.get(key, {"class_type": "", "inputs": {}})
            inputs = {n: (of(v[0]), v[1]) if is_link(v) else v for n, v in node["inputs"].items()}
            hashes[key] = hash((node["class_type"], repr(sorted(inputs.items()))))
        return hashes[key]

    return sorted(map(of, prompt))
