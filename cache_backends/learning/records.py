"""What learning stores. docs/architecture.md defines the words."""

import math
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ..profiles.profile import WITH_NOISE, Conditions, Statistic

SKETCH_SIZE = 12
SKETCH_TOLERANCE = 0.01  # Another GPU's encoder moves a sketch by less than this share.

FastKind = Literal["profile", "default", "shorter"]
Kind = Literal["plain", FastKind]
Forecasts = Literal["usual", "unusual", "failed"]
Decibels = Annotated[float, Field(ge=-100, le=200)]
Evaluations = Annotated[int, Field(gt=0, le=1200)]
Number = Annotated[int, Field(ge=0, le=2**53)]
Time = Annotated[float, Field(ge=0, le=2)]
# These few random projections of a tensor tell it from others, and nothing can be had back.
Sketch = Annotated[tuple[Statistic, ...], Field(min_length=SKETCH_SIZE, max_length=SKETCH_SIZE)]


def is_same(one: Sketch, other: Sketch) -> bool:
    return math.dist(one, other) <= SKETCH_TOLERANCE * math.hypot(*one)


class Record(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)


class Job(Record):
    """All that may decide how well a way of sampling does, apart from the prompt and the seed."""

    model: str
    sampler: str
    adds_noise: bool  # Or it cannot be repaid for another reason, so answers are only held.
    magnifies_misses: bool = False  # cfg_pp samplers do.
    evaluations: Evaluations
    start: Time
    middle: Time
    end: Time
    cfg: Annotated[float, Field(ge=1, le=1000)]
    size: Annotated[float, Field(ge=0, le=64)]  # It is log2 of the number of a latent's values.
    extras: str  # It hashes the mask's share, LoRAs, controls, patches and the sampler's options.

    @classmethod
    def of(cls, conditions: Conditions, size: float, extras: str) -> "Job":
        times = (conditions.times[0], round(conditions.middle, 4), conditions.end_time)
        start, middle, end = (min(max(each, 0.0), 2.0) for each in times)
        return cls(
            model=f"{conditions.model} {conditions.file}".strip(),
            sampler=conditions.sampler.removesuffix(WITH_NOISE),
            adds_noise=conditions.sampler.endswith(WITH_NOISE),
            magnifies_misses=conditions.parts > 1,
            evaluations=len(conditions.times),
            start=start,
            middle=middle,
            end=end,
            cfg=min(max(conditions.cfg or 1.0, 1.0), 1000.0),
            size=size,
            extras=extras,
        )


class Recipe(Record):
    """A way of sampling a job."""

    kind: Kind
    evaluations: Evaluations
    entry: str | None = None  # A profile follows the entry of this name.
    # A profile's run whose difficulty is over this halfway gets a quarter more evaluations.
    more_above: Statistic | None = None


class Trial(Record):
    """A fast run of a picture that it had not learned from, to be compared with a better run."""

    job: Job
    prompt: Sketch
    picture: str  # The trials of one picture share this.
    kind: FastKind
    evaluations: Evaluations
    learned_from: Number = 0  # The profile had seen this many pictures.
    against_half: bool = False  # The better run was the half run, and not the plain one.


class Score(Trial):
    """A trial with its result."""

    decibels: Annotated[tuple[Decibels, ...], Field(min_length=1, max_length=64)]  # By picture.
    detail: Annotated[float, Field(ge=0, le=100)] | None = None  # It kept this share.
    difficulty: Decibels | None = None  # It says by how much its forecasts missed.
    on_latent: bool = False
    was_expected: bool = True

    @model_validator(mode="after")
    def _is_of_a_fast_run(self) -> "Score":
        if self.evaluations >= self.job.evaluations:
            raise ValueError("a trial has as many evaluations as the plain run")
        return self


class Picture(Record):
    """How a picture was made, so that it can be made again, and what that cost."""

    job: Job
    key: str  # It hashes the noise, the schedule, the extras and the fidelity.
    prompt: Sketch
    image: Sketch
    recipe: Recipe
    spent: Number = 0  # It counts the evaluations of all its runs.
    tried: tuple[Kind, ...] = ()  # Its audit tried these, with a score or without.
    forecasts: Forecasts = "usual"

    def is_again(self, other: "Picture") -> bool:
        return (
            self.key == other.key
            and is_same(self.prompt, other.prompt)
            and is_same(self.image, other.image)
        )
