"""Messages as bytes. Both ends are our own processes, so they may be pickles."""

import io
from typing import Any

import torch


def encode(message: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(message, buffer)
    return buffer.getvalue()


def decode(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
