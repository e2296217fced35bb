"""What the host and its workers tell each other. Plain data only."""

from dataclasses import dataclass

import torch

from ..blocks.spans import CallPosition, Findings
from ..options import Options
from ..reporting.records import CallOutcome
from .constants import Constant
from .layout import Layout

Control = dict[str, list[torch.Tensor | None]]  # ControlNet's residuals
Latent = torch.Tensor | list[torch.Tensor]  # a list where there is audio beside the video


@dataclass(frozen=True)
class ModelDescription:
    """What a worker found in a file."""

    # ComfyUI's config, in two parts, because its `__getattr__` defeats pickle.
    config_class: type
    config_fields: Options
    size: int  # in bytes, once loaded
    converted_size: int  # of what cannot be used from the file as it is
    block_size: int
    quantisations: frozenset[str]
    weight_dtype: torch.dtype
    compute_dtype: torch.dtype
    possible_dtypes: frozenset[torch.dtype]  # to compute in, on this rank's device


@dataclass(frozen=True)
class Memory:
    """The memory that a rank has, in bytes."""

    free_ram: int  # of the rank's machine
    vram_for_weights: int | None  # of its card, when that is empty


@dataclass(frozen=True)
class Loaded:
    size: int  # of this rank's weights
    on_device: int
    shapes: dict[str, torch.Size]  # of the patched weights, since a LoRA may widen one


@dataclass(frozen=True)
class ForwardRequest:
    layout: Layout
    x: Latent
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
    output: Latent | None  # from the first rank of a lane only
    outcome: CallOutcome
    computing_ms: float
    tokens: int  # this rank's
    peak_memory: int
    findings: Findings | None
