"""Learns a profile for a workflow, on seeds that nothing is scored on."""

from collections.abc import Iterator
from typing import Any

from ..api.client import Prompt
from ..batch.servers import hash_of
from ..graphs.values import reseeded
from .variants import LEARN, before_samplers

QUEUES, FIRST_SEED_OFFSET = 4, 1000


def profile_name(prompt: Prompt) -> str:
    """Names a profile after the workflow's hash, so that a sweep resumes and spares the user's."""
    return f"tune-{hash_of(prompt)}"


def learning_prompts(prompt: Prompt, name: str, object_info: dict[str, Any]) -> Iterator[Prompt]:
    learning = before_samplers(prompt, LEARN, {"name": name}, object_info)
    return (reseeded(learning, FIRST_SEED_OFFSET + queue) for queue in range(QUEUES))
