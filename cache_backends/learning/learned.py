"""All that is known of a model. A profile's file, Speed Up's file and a plan each hold this."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Annotated, TypeVar

from pydantic import Field, model_validator

from ..profiles.profile import Conditions, DoesNotFit, Entry
from ..profiles.stored import StoredEntry
from .records import Decibels, Job, Picture, Recipe, Record, Score
from .regression import near

MOST_PICTURES, MOST_ENTRIES, MOST_SCORES, MOST_SCORES_OF_A_JOB, MOST_RUNS = 400, 16, 128, 32, 256

Item = TypeVar("Item")
Self = TypeVar("Self", bound="Learned")


class Learned(Record):
    """In each list, what was used last comes last."""

    entries: tuple[StoredEntry, ...] = ()
    scores: Annotated[tuple[Score, ...], Field(max_length=8 * MOST_SCORES)] = ()
    pictures: tuple[Picture, ...] = ()

    @model_validator(mode="after")
    def _recipes_can_be_followed(self: Self) -> Self:
        for picture in self.pictures:
            self.check(picture.recipe, picture.job.evaluations)
        return self

    def check(self, recipe: Recipe, evaluations: int) -> None:
        if recipe.kind != "plain" and not 2 <= recipe.evaluations < evaluations:
            raise ValueError("its evaluations are not those of a faster run")
        if (recipe.kind == "profile") != (self.named(recipe.entry) is not None):
            raise ValueError("it has no profile to follow")

    def named(self, name: str | None) -> StoredEntry | None:
        return next((entry for entry in self.entries if entry.name == name), None)

    def entry_for(self, run: Conditions) -> StoredEntry:
        """Returns the entry that is nearest to the run, or raises `DoesNotFit`."""
        if not self.entries:
            raise DoesNotFit("it has learned nothing yet")

        def distance(entry: StoredEntry) -> tuple[int, int, bool]:
            found = entry.conditions.differences(run, bool(entry.changes))
            return sum(found.values()), len(found), not entry.conditions.has_times_of(run)

        nearest = min(reversed(self.entries), key=distance)
        for words, bars in nearest.conditions.differences(run, bool(nearest.changes)).items():
            if bars:
                raise DoesNotFit(f"it was learned {words}")
        return nearest

    def fitting(self, run: Conditions) -> StoredEntry | None:
        try:
            return self.entry_for(run)
        except DoesNotFit:
            return None

    def with_entry(self: Self, new: Entry) -> Self:
        """Adds a picture's path to the nearest entry, which then becomes this job's own."""
        before = self.fitting(new.conditions)
        if before and before.changes == new.changes:
            runs = () if before.conditions.differences(new.conditions) else before.runs
            new = replace(before.entry().under(new.conditions), runs=runs[-MOST_RUNS:]) + new
        needed = {picture.recipe.entry for picture in self.pictures}
        kept = (
            each
            for each in self.entries
            if each.name in needed
            or (each.conditions, each.changes) != (new.conditions, new.changes)
        )
        return self.model_copy(update={"entries": (*kept, StoredEntry.of(new))})

    def with_scores(self: Self, job: Job, new: Iterable[Score]) -> Self:
        """Also marks the scores of jobs near this one as used."""
        scores = list({_identity(each): each for each in (*self.scores, *new)}.values())
        is_near = set(map(id, near(job, scores)))
        others, own = _split(scores, lambda score: id(score) in is_near)
        scores = [*others, *own[-MOST_SCORES_OF_A_JOB:]]
        return self.model_copy(update={"scores": tuple(scores[-MOST_SCORES:])})

    def with_picture(self: Self, new: Picture, entry: StoredEntry | None, run: Conditions) -> Self:
        """`entry` is the one that it followed. What was used least recently is dropped."""
        others, earlier = _split(self.pictures, new.is_again)
        pictures = [*others, *earlier[-1:]] if earlier and not new.spent else [*others, new]
        pictures, current = pictures[-MOST_PICTURES:], self.fitting(run)
        entries = [*([entry] if entry and not self.named(entry.name) else []), *self.entries]
        entries.sort(key=lambda each: each is current)
        needed = {p.recipe.entry for p in pictures} | {e.name for e in entries[-MOST_ENTRIES:]}
        kept = tuple(each for each in entries if each.name in needed)
        return self.model_copy(update={"entries": kept, "pictures": tuple(pictures)})

    def after(self: Self, older: "Learned") -> Self:
        """Adds the entries and scores of `older`, and lets its own come later."""
        entries = {each.name: each for each in (*older.entries, *self.entries)}
        for each in self.entries:
            entries[each.name] = entries.pop(each.name)
        known = {_identity(each) for each in self.scores}
        scores = (*(s for s in older.scores if _identity(s) not in known), *self.scores)
        found = {"entries": tuple(entries.values()), "scores": scores[-MOST_SCORES:]}
        return self.model_copy(update=found)


def _identity(score: Score) -> tuple[object, ...]:
    return score.picture, score.job, score.kind, score.evaluations, score.against_half


def _split(items: Iterable[Item], test: Callable[[Item], bool]) -> tuple[list[Item], list[Item]]:
    """Returns those that fail the test, and then those that pass."""
    parts: tuple[list[Item], list[Item]] = [], []
    for item in items:
        parts[bool(test(item))].append(item)
    return parts


class Pin(Record):
    """How a plan samples any picture of one job while it is pinned."""

    conditions: Conditions
    fidelity: Annotated[float, Field(gt=0, le=100)]
    target: Decibels  # It is over the fidelity where several samplers share one picture.
    recipe: Recipe
    # Version 1 followed this while carried too: for the run of this hash or, if empty, for all.
    binds: str | None = None


Weights = Annotated[
    tuple[Annotated[int, Field(ge=-127, le=127)], ...], Field(min_length=256, max_length=256)
]


class PlanPart(Learned):
    """What a plan says of one model."""

    weights: Weights
    pins: tuple[Pin, ...] = ()

    @model_validator(mode="after")
    def _pins_can_be_followed(self) -> "PlanPart":
        for pin in self.pins:
            self.check(pin.recipe, len(pin.conditions.times))
        return self
