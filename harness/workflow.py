"""Reading a workflow file, and turning it into the prompt that ComfyUI's API takes."""

import json
from pathlib import Path
from typing import Any

from ..runtime.reporting.stages import stage_of
from .api.client import Prompt
from .api.messages import node_label
from .console import say
from .errors import HarnessError
from .graphs.conversion import converted, is_ui_format
from .graphs.edits import feeding, is_link
from .media.embedded import embedded_texts

MOST_MEGABYTES = 64


def read_workflow(path: Path, prefer_ui: bool = False) -> dict[str, Any]:
    """Reads a workflow in UI or API format, from JSON or from an output that ComfyUI saved."""
    try:
        text = _text(path, prefer_ui)
    except OSError as error:
        raise HarnessError(f"Cannot read {path}: {error.strerror or error}.") from error
    if len(text) > MOST_MEGABYTES * 10**6:
        raise HarnessError(f"{path} is over {MOST_MEGABYTES} MB, too large to be a workflow.")
    try:
        workflow = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise HarnessError(
            f"{path} is not valid JSON, or a picture or video by its name: {error}."
        ) from error
    if isinstance(workflow, dict) and _is_api_format(workflow.get("prompt")):
        workflow = workflow["prompt"]
    if not (is_ui_format(workflow) or _is_api_format(workflow)):
        raise HarnessError(
            f"{path} is not a ComfyUI workflow in UI or API format{_flaw(workflow)}."
        )
    return dict(workflow)


def write_workflow(path: Path, workflow: dict[str, Any]) -> None:
    path.write_text(json.dumps(workflow, indent=1, ensure_ascii=False), encoding="utf-8")


def _text(path: Path, prefer_ui: bool) -> str | bytes:
    texts = embedded_texts(path)
    if texts is None:
        with path.open("rb") as file:
            return file.read(MOST_MEGABYTES * 10**6 + 1)
    if not texts:
        raise HarnessError(f"{path} holds no workflow. Editors and websites strip it from a file.")
    # `prompt` is exactly what ran.
    return texts.get("workflow" if prefer_ui else "prompt") or next(iter(texts.values()))


def _is_api_format(workflow: Any) -> bool:
    return isinstance(workflow, dict) and bool(workflow) and all(map(_is_node, workflow.values()))


def _is_node(node: Any) -> bool:
    return (
        isinstance(node, dict)
        and isinstance(node.get("class_type"), str)
        and isinstance(node.get("inputs"), dict)
        and isinstance(node.get("_meta", {}), dict)
    )


def _flaw(workflow: Any) -> str:
    """Names the entry that spoils an API workflow, such as a node exported without its pack."""
    if not isinstance(workflow, dict) or not any(map(_is_node, workflow.values())):
        return ""
    broken = next(key for key, node in workflow.items() if not _is_node(node))
    return f": its entry {broken!r} lacks class_type or inputs"


def to_prompt(workflow: dict[str, Any], object_info: dict[str, Any]) -> Prompt:
    if is_ui_format(workflow):
        return _without_missing_idle_nodes(converted(workflow, object_info), object_info)
    # A PNG's nodes also hold the fingerprints of the run that saved it.
    fields = ("class_type", "inputs", "_meta")
    prompt = {key: {f: node[f] for f in fields if f in node} for key, node in workflow.items()}
    return _without_missing_idle_nodes(prompt, object_info)


def _without_missing_idle_nodes(prompt: Prompt, object_info: dict[str, Any]) -> Prompt:
    """Leaves out the nodes that feed no output and that the server lacks, such as labels."""
    schemas = {key: object_info.get(node["class_type"]) for key, node in prompt.items()}
    needed = feeding(prompt, (key for key in prompt if (schemas[key] or {}).get("output_node")))
    missing = {key for key in prompt.keys() - needed if schemas[key] is None}
    # One that alone takes a decoded picture is the workflow's save node, and is to be reported.
    decoders = {key for key in prompt.keys() - needed if stage_of(schemas[key] or {}) == "decoding"}
    missing = {key for key in missing if not decoders & (feeding(prompt, [key]) - {key})}
    if not needed or not missing:
        return prompt
    for key in sorted(missing):
        if any(map(is_link, prompt[key]["inputs"].values())):
            say(f"Leaving out {node_label(key, prompt)}, which this ComfyUI does not have.")
    return {key: node for key, node in prompt.items() if not missing & feeding(prompt, [key])}


def check_installed(prompt: Prompt, object_info: dict[str, Any]) -> None:
    missing = [
        node_label(key, prompt) for key in prompt if prompt[key]["class_type"] not in object_info
    ]
    if missing:
        raise HarnessError(
            f"This ComfyUI does not have {', '.join(missing)}. Install the pack that provides "
            "it, or pass --comfyui with a ComfyUI that has it."
        )
