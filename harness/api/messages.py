"""ComfyUI's error objects as sentences that name the node and the cause."""

from typing import Any


def node_label(node_id: str, prompt: dict[str, Any]) -> str:
    node = prompt.get(node_id, {})
    kind = node.get("class_type", "unknown")
    title = node.get("_meta", {}).get("title", kind)
    return f"node {node_id} ({kind})" if title == kind else f"node {node_id} ({kind}, {title!r})"


def describe_rejection(answer: dict[str, Any], prompt: dict[str, Any]) -> str:
    causes = [
        f"{node_label(node_id, prompt)}: {_sentence(error)}"
        for node_id, node in (answer.get("node_errors") or {}).items()
        for error in node["errors"]
    ]
    causes = causes or [_sentence(answer.get("error", "no reason given"))]
    return "\n  ".join(["ComfyUI rejected the workflow:", *causes])


def _sentence(error: dict[str, Any] | str) -> str:
    if isinstance(error, str):
        return error
    return ": ".join(str(error[key]) for key in ("message", "details") if error.get(key))


def describe_failure(event: dict[str, Any], prompt: dict[str, Any]) -> str:
    label = node_label(str(event.get("node_id")), prompt)
    if "exception_message" not in event:
        return f"The run was interrupted at {label}."
    return f"The workflow failed at {label}: {event['exception_message'].strip()}"
