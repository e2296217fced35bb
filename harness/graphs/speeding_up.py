"""Does to a workflow of either format what "Speed up this workflow" does in the page."""

import copy

from ...nodes.wiring import REPORT, SPEED_UP, Task, Wiring
from ..api.client import Prompt
from ..api.messages import node_label
from ..console import say
from ..errors import HarnessError
from .conversion import BYPASS, Json, converted, is_ui_format
from .edits import bypassed
from .ui_edits import Editor, nodes_of, scope_of, set_values


def sped_up(workflow: Json, object_info: Json, fidelity: float | None = None) -> Json:
    """Without `fidelity`, new nodes get the default and old ones keep theirs."""
    if SPEED_UP not in object_info:
        raise HarnessError("This ComfyUI does not have Slipstream's Speed Up.")
    workflow = copy.deepcopy(workflow)
    if is_ui_format(workflow):
        _in_ui_format(workflow, object_info)
    else:
        workflow = _in_api_format(workflow, object_info)
    return workflow if fidelity is None else with_value(workflow, object_info, "fidelity", fidelity)


def with_value(workflow: Json, object_info: Json, name: str, value: object) -> Json:
    """Sets this input of every Speed Up, wherever in the workflow its value is kept."""
    is_ui = is_ui_format(workflow)
    workflow = copy.deepcopy(workflow)
    prompt = converted(workflow, object_info, False) if is_ui else workflow
    ours = {key: n["inputs"] for key, n in prompt.items() if n["class_type"] == SPEED_UP}
    editor, index = Editor(workflow, object_info), ("fidelity", "plan").index(name)
    for key, inputs in ours.items():
        if isinstance(inputs.get(name), list):
            say(f"{node_label(key, prompt)} keeps its {name}, which comes through a link.")
        elif not is_ui:
            inputs[name] = value
        else:
            editor.node(key)["widgets_values"][index : index + 1] = [value]
            editor.node(key).get("widgets_values_named", {})[name] = value
    if is_ui:  # A subgraph's node or a primitive may hold it too.
        now = converted(workflow, object_info, False)
        found = {(key, name): now[key]["inputs"].get(name) for key in ours}
        changes = {
            k: (v, value) for k, v in found.items() if v != value and not isinstance(v, list)
        }
        set_values(workflow, changes, object_info)
    return workflow


def _to_do(prompt: Prompt, tasks: list[Task]) -> list[Task]:
    left = list({f"{node_label(task.id, prompt)} {task.why}.": 0 for task in tasks if task.why})
    if all(task.why and "already" not in task.why for task in tasks):
        causes = " ".join(left) or "This workflow has no sampler that takes a MODEL."
        raise HarnessError(f"--speed-up found nothing to speed up. {causes}")
    done = [task for task in tasks if not task.why]
    caches = dict.fromkeys(key for task in done for key in task.caches)
    for line in (*left, *(f"Speed Up takes the place of {node_label(k, prompt)}." for k in caches)):
        say(line)
    return done


def _in_api_format(prompt: Prompt, object_info: Json) -> Prompt:
    tasks, made = _to_do(prompt, Wiring(prompt, object_info).tasks()), dict[str, str]()
    default = object_info[SPEED_UP]["input"]["required"]["fidelity"][1]["default"]
    for task in tasks:
        inputs, scope = prompt[task.id]["inputs"], task.id.rpartition(":")[0]
        links = {"model": inputs[task.input], "vae": prompt[task.decoder]["inputs"][task.vae_input]}
        # Samplers that have one source for their MODEL, and one VAE, share a node.
        key = made.setdefault(repr((scope, links)), _unused(prompt, f"{task.id}-speed-up"))
        prompt[key] = {"class_type": SPEED_UP, "inputs": {**links, "fidelity": default, "plan": ""}}
        inputs[task.input] = [key, 0]
        if task.report:
            prefix = object_info[REPORT]["input"]["required"]["filename_prefix"][1]["default"]
            report = {"after": task.report, "filename_prefix": prefix}
            prompt[f"report-{len(prompt)}"] = {"class_type": REPORT, "inputs": report}
    for key in (key for task in tasks for key in task.caches):
        prompt[key]["class_type"] = ""
    return bypassed(prompt, [""])


def _unused(prompt: Prompt, key: str) -> str:
    return _unused(prompt, f"{key}-2") if key in prompt else key


def _in_ui_format(workflow: Json, object_info: Json) -> None:
    editor, made = Editor(workflow, object_info), dict[object, str]()
    off = [n for n in nodes_of(workflow) if n["type"] == SPEED_UP and n.get("mode") == BYPASS]
    for node in off:
        node["mode"] = 0
    prompt = converted(workflow, object_info, False)
    for node in off:
        node["mode"] = BYPASS
    places = {key: id(editor.node(key)) for key in prompt}
    off_keys = [key for key in prompt if places[key] in map(id, off)]
    tasks = _to_do(prompt, Wiring(prompt, object_info).tasks(off_keys, places))
    for task in tasks:
        for key in task.caches:
            editor.node(key)["mode"] = BYPASS
        if task.turn_on:
            editor.node(task.turn_on)["mode"] = 0
        else:
            _insert(editor, prompt, task, made)
        if task.report:
            source, slot = task.report
            kind = editor.node(source)["outputs"][slot]["type"]  # A switch's class has no one type.
            editor.wire(source, slot, editor.add(task.id.split(":")[0], REPORT, {}), 0, kind)


def _insert(editor: Editor, prompt: Prompt, task: Task, made: dict[object, str]) -> None:
    scope = scope_of(task.id)
    vae = prompt[task.decoder]["inputs"][task.vae_input]
    origin = editor.origin(task.id, task.input) or (None, 0)
    ours = (n for n in editor.graph_of(task.id)["nodes"] if n["type"] == SPEED_UP)
    if any(node["id"] == origin[0] for node in ours):  # Another instance was first.
        new = f"{scope}{origin[0]}"
        editor.node(new)["mode"] = 0
    else:
        if (shared := (scope, origin, *vae)) not in made:
            made[shared] = editor.add(task.id, SPEED_UP, {})
        editor.put_before(task.id, task.input, new := made[shared])
    if scope_of(task.decoder) != scope:
        editor.wire(vae[0], vae[1], new, 1, "VAE")
    elif (source := editor.origin(task.decoder, task.vae_input)) and not editor.origin(new, "vae"):
        editor.feed(source, new, 1, "VAE")
