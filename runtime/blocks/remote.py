"""What the rest of the runtime sees of a model whose weights are in other processes."""

from typing import NoReturn, Protocol

from comfy.model_base import BaseModel

from .runner import BlockRunner
from .spans import SpanSource


class RemoteNetwork(Protocol):
    path: str  # of the model's file
    devices: tuple[str, ...]

    def block_runner(self, spans: SpanSource | None) -> BlockRunner: ...

    def refuse(self, what: str, remedy: str) -> NoReturn: ...


def remote_of(model: BaseModel) -> RemoteNetwork | None:
    return getattr(model, "remote", None)
