"""The version of each file that users keep, and the typed form of reports and calibrations.

Only the fields that we read back are listed, since a version may gain others.
"""

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    ValidationError,
)

from ...cache_backends.coefficients import Signal

RUN, TIMING, CALIBRATION = "slipstream.run", "slipstream.timing", "slipstream.teacache"
PROFILE, SPEED_UP, PLAN = "slipstream.profile", "slipstream.speed_up", "slipstream.plan"
NEWEST = {RUN: 1, TIMING: 1, CALIBRATION: 1, PROFILE: 3, SPEED_UP: 3, PLAN: 3}

Milliseconds = Annotated[FiniteFloat, Field(ge=0)]


class FromNewerVersion(ValueError):
    """The file is sound, so no message may advise deleting it."""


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
    """A TeaCache polynomial. Its file also has `model_file`, `points` and `relative_error`."""

    family: str  # Another family is refused.
    signal: Annotated[Signal, Field(strict=False)]
    coefficients: Annotated[list[FiniteFloat], Field(min_length=1)]  # Highest degree first.
    # The polynomial holds for the signal's changes between these two.
    range: Annotated[list[FiniteFloat], Field(min_length=2, max_length=2)]


Migration = Callable[[dict[str, Any]], dict[str, Any]]
Form = TypeVar("Form", bound=Header)
FORMS: dict[str, type[Header]] = {
    RUN: RunResult,
    TIMING: TimingReport,
    CALIBRATION: Calibration,
}


def read_stored(content: bytes, *formats: str) -> dict[str, Any]:
    """Returns the file's content, if it is a whole one of `formats`. Else raises a ValueError."""
    return _read(content, {name: FORMS[name] for name in formats})[0]


def read_typed(content: bytes, name: str, form: type[Form], migrate: Migration) -> Form:
    return cast(Form, _read(content, {name: form}, migrate)[1])


def _read(
    content: bytes, forms: Mapping[str, type[Header]], migrate: Migration = dict
) -> tuple[dict[str, Any], Header]:
    try:
        stored: dict[str, Any] = json.loads(content)
        header = Header.model_validate(stored)
        if header.format not in forms:
            raise ValueError(f"it is a {header.format}")
        if header.version > NEWEST[header.format]:
            raise FromNewerVersion("it is from a newer Slipstream; update this one")
        if header.version < NEWEST[header.format]:
            stored = _migrated(stored, header.format, migrate)
        return stored, forms[header.format].model_validate_json(json.dumps(stored))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its content"
        raise ValueError(f"{place}: {first['msg']}") from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def _migrated(stored: dict[str, Any], name: str, migrate: Migration) -> dict[str, Any]:
    try:
        return migrate(stored) | {"format": name, "version": NEWEST[name]}
    except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"a field is missing or wrong: {error}") from error


def lossy_reports(run: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the reports of a run's lossy methods. In older files only a cache is one."""
    return [run[slot] for slot in run.get("lossy", ["cache"]) if run.get(slot)]


def warnings_of(result: Mapping[str, Any]) -> list[str]:
    """Returns each distinct warning of a run's result or a timing report, with its node's name."""
    reports = [each for run in result["runs"] for each in run.values() if isinstance(each, dict)]
    found: list[str] = []
    for report in (*reports, *result.get("encode_caches", ())):
        if "warnings" in report:
            name = report.get("name") if "settings" in report else None
            found += (f"{name}: {text}" if name else text for text in report["warnings"])
        elif report.get("warning"):  # Older files have only the whole line.
            found.append(report["message"])
    return list(dict.fromkeys(found))
