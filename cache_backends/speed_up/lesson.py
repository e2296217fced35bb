"""What Speed Up knows of one kind of job on one model. It is stored, and it travels."""

from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from ..auto.own_sigmas import is_falling
from ..profiles.profile import Conditions, Count, Entry, Statistic, is_alike
from ..profiles.stored import StoredEntry

QUEUES = 3  # A model's first job is learned from this many queues, and any later job from one.
# Within these factors of cfg, a lesson holds as it is, or its profile is a start for another.
SAME_CFG, NEAR_CFG = 1.25, 2.0
LEAST_STEP_RATIO, LARGEST_REACH = 0.7, 0.05  # A profile cannot be stretched to more steps or t.

Kind = Literal["plain", "profile", "default", "shorter"]
Decibels = Annotated[float, Field(ge=-100, le=200)]


class Record(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)


class Score(Record):
    """One trial: a fast run of a picture, against its plain run."""

    kind: Kind
    evaluations: Count
    decibels: Annotated[tuple[Decibels, ...], Field(min_length=1, max_length=64)]  # One a picture.
    difficulty: Decibels | None = None  # A profile's forecasts missed by this over the expected.
    is_held_out: bool = True  # The plan had not learned from these pictures.


class Lesson(Record):
    conditions: Conditions
    queues_done: NonNegativeInt = 0
    queues_left: NonNegativeInt = QUEUES
    runs: Annotated[tuple[str, ...], Field(max_length=64)] = ()  # No picture counts twice.
    scores: Annotated[tuple[Score, ...], Field(max_length=64)] = ()
    profile: StoredEntry | None = None
    # For some budgets, this has the fidelity of the latent in the planner's simulation.
    simulated: tuple[tuple[Count, Statistic], ...] = ()

    @model_validator(mode="after")
    def _parts_agree(self) -> "Lesson":
        if self.profile and (self.profile.conditions != self.conditions or not self.simulated):
            raise ValueError("its profile is of another job")
        if any(score.evaluations >= self.evaluations for score in self.scores):
            raise ValueError("a trial has as many evaluations as the plain run")
        return self

    @property
    def evaluations(self) -> int:
        return len(self.conditions.times)

    def fits(self, run: Conditions) -> bool:
        """Tells whether its scores hold for a run. The prompt, the size and LoRAs may differ."""
        own, has_changes = self.conditions, bool(self.profile and self.profile.changes)
        is_like = len(run.times) == self.evaluations and is_alike(own.cfg, run.cfg, SAME_CFG)
        return is_like and own.misfit(run) is None and (own.has_times_of(run) or not has_changes)

    def entry_for(self, run: Conditions) -> Entry | None:
        """Returns its profile under a run's schedule, if it can be carried there."""
        own = self.conditions
        if self.profile is None or (own.bands, own.parts) != (run.bands, run.parts):
            return None
        is_smooth = not (self.profile.changes or own.restarts or run.restarts)
        covers = (
            all(is_falling(np.array(each.times)) for each in (own, run))
            and self.evaluations >= LEAST_STEP_RATIO * len(run.times)
            and own.times[0] + LARGEST_REACH >= run.times[0]
            and own.times[-1] - 4 * LARGEST_REACH <= run.times[-1]
        )
        is_near = is_smooth and covers and is_alike(own.cfg, run.cfg, NEAR_CFG)
        return self.profile.entry().under(run) if is_near or self.fits(run) else None
