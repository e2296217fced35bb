"""What the host and its workers tell each other about a model call. Plain data only."""

from dataclasses import dataclass

import torch

from ..blocks.spans import CallPosition, Findings
from ..options import Options
from ..reporting.records import CallOutcome
from .constants import Constant
from .layout import Layout

Control = dict[str, list[torch.Tensor | None]]  # ControlNet's residuals


@dataclass(frozen=True)
class ForwardRequest:
    layout: Layout
    x: torch.Tensor
    timestep: torch.Tensor
    control: Control | None
    options: Options
    position: CallPosition | None
    # These two seldom change during a run, so a Constant stands for each tensor in them.
    further_channels: Constant | None  # of x, as image-to-video has
    keywords: Options
    constants: dict[Constant, torch.Tensor | None]  # to add, or with None to drop


@dataclass(frozen=True)
class ForwardAnswer:
    output: torch.Tensor | None  # from the first rank of a lane only
    outcome: CallOutcome
    computing_ms: float
    peak_memory: int
    findings: Findings | None
