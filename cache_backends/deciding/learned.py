"""All that is known of a model. A profile's file, Speed Up's file and a plan each hold this."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, TypeVar

from pydantic import Field

from ..profiles.profile import Conditions, DoesNotFit, Entry
from ..profiles.stored import StoredEntry
from .choosing import near
from .records import (
    Account,
    Decibels,
    FastRun,
    Fingerprint,
    Picture,
    Recipe,
    Record,
    Score,
    Settings,
)

MOST_PICTURES, MOST_SCORES, MOST_NEAR_SCORES, MOST_RECENT, MOST_RUNS = 400, 128, 32, 16, 256

Self = TypeVar("Self", bound="Learned")


class Learned(Record):
    """In each list, what was used last comes last."""

    entries: tuple[StoredEntry, ...] = ()  # Speed Up has only those of migrated pictures.
    scores: Annotated[tuple[Score, ...], Field(max_length=MOST_SCORES)] = ()
    recent: Annotated[tuple[FastRun, ...], Field(max_length=MOST_RECENT)] = ()
    pictures: Annotated[tuple[Picture, ...], Field(max_length=2 * MOST_PICTURES)] = ()
    account: Account = Account()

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
        """Adds a picture's path to the nearest entry, which then becomes these conditions' own."""
        before = self.fitting(new.conditions)
        if before and before.changes == new.changes:
            runs = () if before.conditions.differences(new.conditions) else before.runs
            new = replace(before.entry().under(new.conditions), runs=runs[-MOST_RUNS:]) + new
        key = new.conditions, new.changes
        kept = (each for each in self.entries if (each.conditions, each.changes) != key)
        return self.model_copy(update={"entries": (*kept, StoredEntry.of(new))})

    def with_runs(self: Self, scores: Sequence[Score], unchecked: Sequence[FastRun] = ()) -> Self:
        """No one kind of work can push out the scores of all the others."""
        kept = _without_twins(*self.scores, *scores)
        alike = near(scores[-1].settings, kept) if scores else []
        dropped = set(alike[:-MOST_NEAR_SCORES])
        kept = [each for each in kept if each not in dropped]
        recent = _without_twins(*self.recent, *unchecked)
        lists = {"scores": tuple(kept[-MOST_SCORES:]), "recent": tuple(recent[-MOST_RECENT:])}
        return self.model_copy(update=lists)

    def with_work(self: Self, settings: Settings, usual: float, spent: float) -> Self:
        """Enters a picture that would have taken `usual` evaluations with no check."""
        work = (each * 2**settings.size for each in (settings.evaluations, usual, spent))
        return self.model_copy(update={"account": self.account.after(*work)})

    def with_pictures(self: Self, new: Iterable[Picture], *entries: StoredEntry | None) -> Self:
        """They follow these `entries`. The oldest go, and tiles only push out other tiles."""
        newest_first: dict[Fingerprint, Picture] = {}
        for picture in reversed([*self.pictures, *new]):
            newest_first.setdefault(picture.fingerprint, picture)
        whole = [each for each in newest_first.values() if not each.is_tile][:MOST_PICTURES]
        tiles = [each for each in newest_first.values() if each.is_tile][:MOST_PICTURES]
        named = {each.name: each for each in (*self.entries, *entries) if each}
        lists = {"pictures": tuple(reversed([*whole, *tiles])), "entries": tuple(named.values())}
        return self.model_copy(update=lists)

    def after(self: Self, older: "Learned") -> Self:
        """Adds what `older` knows, apart from its account, and lets its own come later."""
        both = older.with_runs(self.scores, self.recent).with_pictures(self.pictures, *self.entries)
        lists = ("entries", "scores", "recent", "pictures")
        return self.model_copy(update={name: getattr(both, name) for name in lists})


Run = TypeVar("Run", bound=FastRun)


def _without_twins(*runs: Run) -> list[Run]:
    return list({(r.picture, r.settings, r.kind, r.evaluations): r for r in runs}.values())


class Pin(Record):
    """How a plan samples any picture under these conditions while it is pinned."""

    conditions: Conditions
    fidelity: Annotated[float, Field(gt=0, le=100)]
    target: Decibels  # It is over the fidelity where several samplers share one picture.
    recipe: Recipe


Weights = Annotated[
    tuple[Annotated[int, Field(ge=-127, le=127)], ...], Field(min_length=256, max_length=256)
]


class PlanPart(Learned):
    """What a plan says of one model."""

    weights: Weights
    pins: Annotated[tuple[Pin, ...], Field(max_length=MOST_PICTURES)] = ()
