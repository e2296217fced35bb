"""Reading a workflow file, and turning it into the prompt that ComfyUI's API takes."""

import json
import logging
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from .client import Prompt
from .errors import HarnessError


def read_workflow(path: Path) -> dict[str, Any]:
    """The workflow in UI or API format."""
    try:
        workflow = json.loads(path.read_bytes())
    except OSError as error:
        raise HarnessError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise HarnessError(f"{path} is not valid JSON: {error}.") from error
    if not (_is_ui_format(workflow) or _is_api_format(workflow)):
        raise HarnessError(f"{path} is not a ComfyUI workflow in UI or API format.")
    return dict(workflow)


def _is_ui_format(workflow: Any) -> bool:
    return isinstance(workflow, dict) and isinstance(workflow.get("nodes"), list)


def _is_api_format(workflow: Any) -> bool:
    nodes = workflow.values() if isinstance(workflow, dict) else ()
    return bool(nodes) and all(
        isinstance(node, dict)
        and isinstance(node.get("class_type"), str)
        and isinstance(node.get("inputs"), dict)
        for node in nodes
    )


def to_prompt(workflow: dict[str, Any], object_info: dict[str, Any]) -> Prompt:
    return _converted(workflow, object_info) if _is_ui_format(workflow) else workflow


def _converted(workflow: dict[str, Any], object_info: dict[str, Any]) -> Prompt:
    from comfy_cli import workflow_to_api

    # The converter logs what it cannot convert, and goes on without it.
    complaints = BufferingHandler(capacity=10_000)
    complaints.setLevel(logging.ERROR)
    workflow_to_api.logger.addHandler(complaints)
    try:
        prompt: Prompt = workflow_to_api.convert_ui_to_api(workflow, object_info)
    except workflow_to_api.WorkflowConversionError as error:
        raise HarnessError(f"comfy-cli cannot convert this workflow: {error}") from error
    finally:
        workflow_to_api.logger.removeHandler(complaints)
    if complaints.buffer:
        cause = complaints.buffer[0].getMessage()
        raise HarnessError(f"comfy-cli cannot convert this workflow: {cause}")
    return prompt
