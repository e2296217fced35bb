"""What the host and its workers tell each other about a model call. Plain data only."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ..blocks import Verdict
from ..spans import Place
from .layout import Layout
from .wire import Constant


@dataclass(frozen=True)
class Request:
    layout: Layout
    lane: int
    x: torch.Tensor
    timestep: torch.Tensor
    control: dict[str, list[torch.Tensor | None]] | None
    options: dict[str, Any]
    place: Place | None  # None where no cache may act
    # With a Constant for each tensor: further input channels, then the model's other arguments.
    steady: tuple[Constant | None, dict[str, Any]]
    constants: dict[Constant, torch.Tensor | None]


@dataclass(frozen=True)
class Answer:
    output: torch.Tensor | None  # from the first rank of a lane only
    verdict: Verdict
    busy_ms: float
    communication_ms: float
    peak_memory: int
    notes: dict[str, None] = field(default_factory=dict)
    polynomials: dict[str, str] = field(default_factory=dict)
