"""Reading a workflow file, and turning it into the prompt that ComfyUI's API takes."""

import json
import logging
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, BinaryIO

from PIL.PngImagePlugin import PngImageFile

from .client import Prompt
from .errors import HarnessError
from .messages import node_label

MOST_MEGABYTES = 64
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def read_workflow(path: Path) -> dict[str, Any]:
    """The workflow in UI or API format, from JSON or from a PNG that ComfyUI saved."""
    try:
        with path.open("rb") as file:
            is_png = file.peek(8).startswith(PNG_SIGNATURE)
            text = _embedded(file, path) if is_png else file.read(MOST_MEGABYTES * 10**6 + 1)
    except OSError as error:
        raise HarnessError(f"Cannot read {path}: {error.strerror or error}.") from error
    if len(text) > MOST_MEGABYTES * 10**6:
        raise HarnessError(f"{path} is over {MOST_MEGABYTES} MB, too large to be a workflow.")
    try:
        workflow = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise HarnessError(f"{path} is not valid JSON or a PNG: {error}.") from error
    if isinstance(workflow, dict) and _is_api_format(workflow.get("prompt")):
        workflow = workflow["prompt"]
    if not (_is_ui_format(workflow) or _is_api_format(workflow)):
        raise HarnessError(
            f"{path} is not a ComfyUI workflow in UI or API format{_flaw(workflow)}."
        )
    return dict(workflow)


def _embedded(file: BinaryIO, path: Path) -> str:
    try:
        chunks = PngImageFile(file).info  # unlike Image.open, takes a picture of any size
    except (SyntaxError, ValueError) as error:
        raise HarnessError(f"Cannot read {path}: {error}.") from error
    text = chunks.get("prompt") or chunks.get("workflow")  # `prompt` is exactly what ran
    if not text:
        raise HarnessError(f"{path} holds no workflow. Editors and websites strip it from a PNG.")
    return str(text)


def _is_ui_format(workflow: Any) -> bool:
    return isinstance(workflow, dict) and isinstance(workflow.get("nodes"), list)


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
    """ComfyUI exports a node whose pack is missing without its class."""
    if not isinstance(workflow, dict) or not any(map(_is_node, workflow.values())):
        return ""
    broken = next(key for key, node in workflow.items() if not _is_node(node))
    return f": its entry {broken!r} lacks class_type or inputs"


def to_prompt(workflow: dict[str, Any], object_info: dict[str, Any]) -> Prompt:
    if _is_ui_format(workflow):
        return _converted(workflow, object_info)
    # A PNG's nodes also hold the fingerprints of the run that saved it.
    fields = ("class_type", "inputs", "_meta")
    return {key: {f: node[f] for f in fields if f in node} for key, node in workflow.items()}


def check_installed(prompt: Prompt, object_info: dict[str, Any]) -> None:
    missing = [
        node_label(key, prompt) for key in prompt if prompt[key]["class_type"] not in object_info
    ]
    if missing:
        raise HarnessError(
            f"This ComfyUI does not have {', '.join(missing)}. Install the pack that provides "
            "it, or pass --comfyui with a ComfyUI that has it."
        )


def _converted(workflow: dict[str, Any], object_info: dict[str, Any]) -> Prompt:
    from comfy_cli import workflow_to_api

    # The converter logs what it cannot convert, and goes on without it.
    complaints = BufferingHandler(capacity=10_000)
    complaints.setLevel(logging.ERROR)
    workflow_to_api.logger.addHandler(complaints)
    try:
        prompt: Prompt = workflow_to_api.convert_ui_to_api(workflow, object_info)
    except (workflow_to_api.WorkflowConversionError, TypeError, AttributeError, KeyError) as error:
        raise HarnessError(f"comfy-cli cannot convert this workflow: {error}") from error
    finally:
        workflow_to_api.logger.removeHandler(complaints)
    if complaints.buffer:
        cause = complaints.buffer[0].getMessage()
        raise HarnessError(f"comfy-cli cannot convert this workflow: {cause}")
    return prompt
