"""What learning stores. docs/architecture.md defines the words."""

import math
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ..profiles.profile import WITH_NOISE, Conditions, Statistic

SKETCH_SIZE = 12
SKETCH_TOLERANCE = 0.01  # Another GPU's encoder moves a sketch by less than this share.
SCORED_PICTURES = 4  # Only this many pictures of a batch are decoded and scored.

FastKind = Literal["profile", "default"]
Decibels = Annotated[float, Field(ge=-100, le=200)]
Evaluations = Annotated[int, Field(gt=0, le=1200)]
Time = Annotated[float, Field(ge=0, le=2)]
Work = Annotated[float, Field(ge=-1e30, le=1e30)]  # It is evaluations times a latent's values.


class Record(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)


class Settings(Record):
    """A sampler's settings, as numbers by which one run can be near another."""

    model: str
    sampler: str
    adds_noise: bool  # It is also true for any other sampler whose past steps cannot be corrected.
    magnifies_misses: bool = False  # cfg_pp samplers do.
    evaluations: Evaluations
    start: Time
    middle: Time
    end: Time
    cfg: Annotated[float, Field(ge=1, le=1000)]
    size: Annotated[float, Field(ge=0, le=64)]  # It is log2 of the number of a latent's values.

    @classmethod
    def of(cls, conditions: Conditions, size: float) -> "Settings":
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
        )


class Recipe(Record):
    """A way of sampling."""

    kind: Literal["plain", FastKind]
    evaluations: Evaluations
    entry: str | None = None  # A profile follows the entry of this name.
    # It computes at these, with the sampler's own evaluations at the whole numbers.
    positions: Annotated[tuple[Statistic, ...], Field(max_length=1200)] = ()
    # Only migrated recipes have this. A run that misses by more halfway gets more evaluations.
    more_above: Statistic | None = None


class FastRun(Record):
    settings: Settings
    picture: str = ""  # The runs of one picture share this.
    kind: FastKind
    evaluations: Evaluations
    forecast_db: Decibels | None = None  # See `forecast_decibels`.

    @model_validator(mode="after")
    def _is_fast(self) -> "FastRun":
        if self.evaluations >= self.settings.evaluations:
            raise ValueError("a fast run has as many evaluations as the plain run")
        return self


class Score(FastRun):
    """A fast run that was compared with a better run of the same picture."""

    decibels: Annotated[tuple[Decibels, ...], Field(min_length=1, max_length=SCORED_PICTURES)]
    detail: Annotated[float, Field(ge=0, le=100)] | None = None  # It kept this share.
    on_latent: bool = False
    against_half: bool = False  # The better run was the half run, and not the plain one.

    def unscored(self) -> FastRun:
        return FastRun(**{name: getattr(self, name) for name in FastRun.model_fields})


class Fingerprint(Record):
    """Tells whether two runs were given the same. Nothing of a prompt can be had back from it."""

    exact: str  # It hashes all that is equal on every machine.
    # These random projections cover the tensors that an encoder has made.
    sketch: Annotated[tuple[Statistic, ...], Field(min_length=SKETCH_SIZE, max_length=SKETCH_SIZE)]

    @property
    def name(self) -> str:
        return f"{self.exact} {self.sketch[0]:g}"

    def matches(self, other: "Fingerprint") -> bool:
        if self.exact != other.exact:
            return False
        return math.dist(self.sketch, other.sketch) <= SKETCH_TOLERANCE * math.hypot(*self.sketch)


class Picture(Record):
    """How a picture was made, so that it can be made again."""

    fingerprint: Fingerprint
    recipe: Recipe
    is_tile: bool = False  # Its node had sampled before in the same queue, as an upscaler does.


class Account(Record):
    """What Speed Up has saved on one model, and what its checks have cost."""

    plain: Work = 0.0  # Plain sampling would have taken this.
    saved: Work = 0.0  # It would have saved this with no checks.
    checks: Work = 0.0
    largest: Work = 0.0  # It is the largest plain run.
    unchecked: Work = 0.0  # It is the part of `plain` since the last check.

    def after(self, plain: float, usual: float, spent: float) -> "Account":
        """Enters a picture that would have taken `usual` with no check, all as `Work`."""
        return Account(
            plain=self.plain + plain,
            saved=self.saved + plain - usual,
            checks=self.checks + spent - usual,
            largest=max(self.largest, plain),
            unchecked=self.unchecked + plain if spent == usual else 0.0,
        )

    def less_work(self) -> float | None:
        spent = self.plain - self.saved + self.checks
        return round(self.plain / spent, 2) if spent > 0 else None
