"""The typed form of each file that users keep. docs/report-format.md describes them.

Only the fields that we read back are listed, since a version may gain others.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    ValidationError,
)

from ...cache_backends.coefficients import Signal
from ...cache_backends.profiles.stored import StoredEntry

RUN, TIMING, CALIBRATION = "slipstream.run", "slipstream.timing", "slipstream.teacache"
PROFILE = "slipstream.profile"
NEWEST = {RUN: 1, TIMING: 1, CALIBRATION: 1, PROFILE: 1}

Milliseconds = Annotated[FiniteFloat, Field(ge=0)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class Header(Strict):
    format: str
    version: int


class Call(Strict):
    reused: bool
    reason: str
    blocks_run: NonNegativeInt | None


class Step(Strict):
    index: NonNegativeInt
    ms: Milliseconds
    state: Literal["computed", "partial", "reused"]
    calls: list[Call]


class Device(Strict):
    name: str


class Cache(Strict):
    name: str
    message: str


class SamplerRun(Strict):
    sampler_node: str | None
    device: Device
    settings: dict[str, Any]
    cache: Cache | None
    unit: str
    total_ms: Milliseconds
    calls: NonNegativeInt
    calls_reused: NonNegativeInt
    blocks_run: NonNegativeInt | None
    steps: list[Step]


class TimingReport(Header):
    runs: list[SamplerRun]


class Output(Strict):
    node: str
    file: str


class PromptNode(Strict):
    class_type: str
    meta: dict[str, Any] = Field({}, alias="_meta")


class RunResult(TimingReport):
    total_ms: Milliseconds
    stages_ms: dict[str, Milliseconds]
    outputs: list[Output]
    prompt: dict[str, PromptNode]


class Calibration(Header):
    family: str
    signal: Annotated[Signal, Field(strict=False)]
    coefficients: Annotated[list[FiniteFloat], Field(min_length=1)]
    range: Annotated[list[FiniteFloat], Field(min_length=2, max_length=2)]


class StoredProfile(Header):
    entries: list[StoredEntry]


FORMS: dict[str, type[Header]] = {
    RUN: RunResult,
    TIMING: TimingReport,
    CALIBRATION: Calibration,
    PROFILE: StoredProfile,
}


def read_stored(content: bytes, *formats: str) -> dict[str, Any]:
    """Returns the file's content, if it is a whole one of `formats`. Else raises a ValueError."""
    try:
        stored: dict[str, Any] = json.loads(content)
        header = Header.model_validate(stored)
        if header.format not in formats:
            raise ValueError(f"it is a {header.format}")
        if header.version > NEWEST[header.format]:
            raise ValueError("it is from a newer Slipstream; update this one")
        FORMS[header.format].model_validate_json(json.dumps(stored))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its content"
        raise ValueError(f"{place}: {first['msg']}") from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    return stored


def lossy_reports(run: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the reports of a run's lossy methods. In older files only a cache is one."""
    return [run[slot] for slot in run.get("lossy", ["cache"]) if run.get(slot)]
