"""Decides how a picture is sampled: by the cheapest recipe, or in an audit.

An audit samples the picture by a reference run, which is delivered, and then tries faster ones.
The reference is the half run, which is the default policy on half of the evaluations, or the plain
run. docs/speed-up.md gives these rules in a user's words.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, takewhile

from ..auto.placement import required_evaluations
from ..auto.policy import EvaluationSchedule
from ..profiles.stored import StoredEntry
from .choosing import SHARE_UNDER, Chooser, Estimate, budgets_for, cheapest, predicted, surprise
from .learned import Learned
from .records import FastKind, Job, Picture, Recipe, is_same
from .regression import near

EVEN_BUDGET = 9
DRAFT_DB = 22.0  # Up to this fidelity, a plan may blur.
UNSEEN_HALF_DB = 30.0  # Up to this fidelity, the half run is delivered before anything is known.
# These are shares of a plain run's evaluations.
FIRST_QUEUE, DEAREST_QUEUE, MOST_OVER = 0.8, 1.5, 1.0
HALF_REACH = 0.8  # The half run judges trials of up to this share of its own evaluations.
LONGEST_GAP = 32  # No more pictures than this pass between two audits.
FREE_AUDITS = 3  # So many may bring no plan before the gaps between them begin to double.
UNUSUAL = 3.0  # Forecasts that miss this many scales more or less than expected call for an audit.
RECENT = 16  # So many pictures remember that forecasts have failed.


@dataclass(frozen=True)
class Advice:
    first: Recipe
    trials: tuple[Recipe, ...] = ()
    room: float = 0.0  # The trials may take this many evaluations.
    most: float = 0.0  # All of the picture's runs may take this many, whatever happens.


class Adviser:
    def __init__(
        self,
        learned: Learned,
        picture: Picture,
        entry: StoredEntry | None,
        schedule: EvaluationSchedule,
        fidelity: float,
        target: float,
    ) -> None:
        """`target` is what this sampler must keep for the picture to have its `fidelity`."""
        self._learned, self._picture = learned, picture
        self._entry, self._schedule = entry, schedule
        self._fidelity, self._target, job = fidelity, target, picture.job
        self.chooser = Chooser(learned.scores, job, picture.prompt, entry.pictures if entry else 0)
        self._job, self._count, self.plain = job, job.evaluations, picture.recipe
        self._near_scores = near(job, self.chooser.scores)
        self._near_pictures = near(job, learned.pictures)
        self.scores = [each for each in self._near_scores if self._has_same_extras(each.job)]
        self.pictures = [each for each in self._near_pictures if self._has_same_extras(each.job)]

    @cached_property
    def estimates(self) -> list[Estimate]:
        kinds: list[FastKind] = ["profile", "default"] if self._entry else ["default"]
        required = {*required_evaluations(self._schedule), *getattr(self._entry, "changes", ())}
        budgets = budgets_for(self._count, len(required))
        return self.chooser.estimates([(kind, budget) for kind in kinds for budget in budgets])

    @cached_property
    def choice(self) -> Estimate | None:
        """It is the cheapest way that keeps the promise, or None for the plain run."""
        return self._cheapest(self.scored, "tenth_percentile")

    @property
    def scored(self) -> list[Estimate]:
        """Lists the ways that have had a trial. Where failures have cost too much, none counts."""
        has_failed = any(each.forecasts == "failed" for each in self.pictures)
        if has_failed and self._savings() < DEAREST_QUEUE - 1 - MOST_OVER:
            return []
        return [each for each in self.estimates if self.chooser.has_scored(each.kind)]

    def recipe(self) -> Recipe:
        if (choice := self.choice) is None or choice.kind != "profile":
            return self.recipe_of(choice) if choice else self.plain
        trial = self.chooser.trial(choice.kind, choice.evaluations)
        hard = predicted("difficulty", self.chooser.scores, [trial]).quantile(1 - SHARE_UNDER)
        return self.recipe_of(choice).model_copy(update={"more_above": round(float(hard[0]), 2)})

    def recipe_of(self, estimate: Estimate) -> Recipe:
        entry = self._entry.name if self._entry and estimate.kind == "profile" else None
        return Recipe(kind=estimate.kind, evaluations=estimate.evaluations, entry=entry)

    def advice(self) -> Advice:
        most = round(self._count * min(DEAREST_QUEUE, 1 + MOST_OVER + self._savings()), 6)
        reference, total = self.reference(), most
        if reference != self.plain:
            total = min(most, self._count * (1.0 if self._near_scores else FIRST_QUEUE))
        room, untried = total - reference.evaluations, self._untried()
        if untried and not self._has_hope():  # Each rival must get its turn before the savings end.
            turns = len(untried) + (self._entry is None and not self._job.adds_noise)
            room = min(
                room, math.ceil(round((MOST_OVER + self._savings()) * self._count / turns, 6))
            )
        if (trials := self._trials(reference, room)) and self._is_due(reference, trials[-1]):
            return Advice(reference, trials, room, most)
        # In turn with plain pictures, a plan that keeps four in five keeps the promise too. That
        # earns the audits which a few unlucky scores would otherwise have ended for good.
        was_plain = bool(self.pictures) and self.pictures[-1].recipe.kind == "plain"
        nearly = self._cheapest(self.scored, "fifth") if was_plain and not self.choice else None
        return Advice(self.recipe_of(nearly) if nearly else self.recipe(), most=most)

    def can_gain(self) -> bool:
        """Tells whether it will sample anything but the plain run."""
        return bool(self._cheapest(self.scored, "fifth") or self.advice().trials)

    def _cheapest(self, estimates: list[Estimate], by: str) -> Estimate | None:
        return cheapest(estimates, self._target, self._fidelity > DRAFT_DB, by)

    def reference(self) -> Recipe:
        half = Recipe(kind="default", evaluations=self._count // 2)
        estimate = next((e for e in self.estimates if self.recipe_of(e) == half), None)
        has_failed = any(each.forecasts == "failed" for each in self._near_pictures[-RECENT:])
        is_safe = not (has_failed or self._job.adds_noise or self._job.magnifies_misses)
        if not (
            estimate and is_safe and self.chooser.trusts_half and half.evaluations >= EVEN_BUDGET
        ):
            return self.plain
        if not self._near_scores:
            is_unseen = not any(each.tried for each in self._near_pictures)
            return half if is_unseen and self._fidelity <= UNSEEN_HALF_DB else self.plain
        if self._savings() < DEAREST_QUEUE - 1:
            return half if estimate.median >= self._target else self.plain
        is_checked = not all(each.against_half for each in self._near_scores)
        return half if is_checked and estimate.fifth >= self._target else self.plain

    def is_unusual(self, recipe: Recipe, difficulty: float | None) -> bool:
        if difficulty is None or recipe.kind == "plain" or not self.chooser.has_scored(recipe.kind):
            return False
        trial = self.chooser.trial(recipe.kind, recipe.evaluations)
        expected = predicted("difficulty", self.chooser.scores, [trial])
        return bool(abs(difficulty - expected.median[0]) > UNUSUAL * expected.scale[0])

    def has_audited_a_failure(self) -> bool:
        return any(each.tried and each.forecasts == "failed" for each in self.pictures)

    @property
    def checked_pictures(self) -> int:
        return len({each.picture for each in self._near_scores})

    def less_work(self) -> float | None:
        """Returns the plain runs' evaluations over those spent, for the pictures of near jobs."""
        made = [each for each in self._near_pictures if each.spent]
        spent = sum(each.spent for each in made)
        return round(sum(each.job.evaluations for each in made) / spent, 2) if made else None

    def _has_same_extras(self, job: Job) -> bool:
        return job.extras == self._job.extras and abs(job.size - self._job.size) <= 1

    def _savings(self) -> float:
        """Returns how many plain runs this job has saved, or those near it if they saved less."""
        own = [each for each in self.pictures if each.job == self._job]
        return min(_saved(self.pictures), _saved(own) if own else math.inf)

    def _is_due(self, reference: Recipe, trial: Recipe) -> bool:
        everything = self._learned.pictures
        if self.choice and not any(each.tried for each in everything) and _saved(everything) < 1:
            return False  # What it knows came from elsewhere, and is used until an audit is paid.
        if set(self._untried()) - {"shorter"} or self._is_prompt_unlike() or not self.scores:
            return True
        if not self.choice:
            return bool(self._untried()) or (self._has_hope() and self._has_waited())
        level, since, is_known = 0, 0, self.has_audited_a_failure()
        for was_expected in {each.picture: each.was_expected for each in self.scores}.values():
            level = level + 1 if was_expected else max(0, level - 2)
        # The seeds of another prompt count as one.
        own = self._picture.prompt
        kinds = {each.picture if is_same(own, each.prompt) else each.prompt for each in self.scores}
        level = min(level, len(kinds))
        for each in self.pictures:
            is_alarming = each.forecasts != "usual" and not is_known
            since = 0 if each.tried else since + 1 + LONGEST_GAP * is_alarming
        # An audit is also due once the doubt that it would lessen has cost as much as it does.
        nearly = self._cheapest(self.scored, "fifth") or self.choice
        doubt = (self.choice.evaluations - nearly.evaluations) / self.checked_pictures
        cost = reference.evaluations + trial.evaluations - 1 - self.choice.evaluations
        return since + 1 >= min(3 ** (level - 1), LONGEST_GAP) or since * doubt >= cost

    def _has_waited(self) -> bool:
        """Audits that bring no plan grow rare too, or they would spend all that was saved."""
        plain = list(takewhile(lambda each: each.recipe.kind == "plain", reversed(self.pictures)))
        ages = [age for age, each in enumerate(plain, 1) if each.tried]
        return not ages or ages[0] >= min(2 ** (len(ages) - FREE_AUDITS), LONGEST_GAP)

    def _is_prompt_unlike(self) -> bool:
        """Tells whether it is far from the audited prompts, or scored low in its only audit."""
        own = self._picture.prompt
        same = [each for each in self._near_scores if is_same(own, each.prompt)]
        others = [each for each in self._near_scores if each not in same]
        if not others or len({each.picture for each in same}) > 1:
            return False
        if same:  # Only a second picture tells a hard prompt from an unlucky seed.
            return surprise("decibels", others, same) < -1
        known = {each.prompt for each in others}
        widest = max((math.dist(*pair) for pair in combinations(known, 2)), default=0)
        return min(math.dist(own, each) for each in known) > widest

    def _untried(self) -> list[FastKind]:
        tried: set[str] = {each.kind for each in self._near_scores}
        tried.update(*(each.tried for each in self._near_pictures))
        return list(dict.fromkeys(each.kind for each in self.estimates if each.kind not in tried))

    def _has_hope(self) -> bool:
        return bool(self._cheapest(self.estimates, "median"))

    def _trials(self, reference: Recipe, room: float) -> tuple[Recipe, ...]:
        """Returns the cheapest plan that may yet do, and a rival that has had no trial."""
        untried, has_hope = self._untried(), self._has_hope()
        # A trial shares the first evaluation, unless it measures the noise in the answers there.
        room += self._count < 2 * EVEN_BUDGET or bool(self._entry and self._entry.roughness)
        most = room if reference == self.plain else min(room, HALF_REACH * reference.evaluations)
        options = [each for each in self.estimates if each.evaluations <= most]
        if not options:
            return ()
        best = self._cheapest(options, "fifth")
        best = best or max(options, key=lambda each: each.fifth)
        # Fewer steps seldom win, so they wait until the main plan has a few scores.
        is_due = untried != ["shorter"] or not has_hope or self.checked_pictures >= 3
        rival = replace(best, kind=untried[0]) if untried and is_due else best
        has_room = rival.kind == "shorter" != best.kind and 2 * best.evaluations - 1 <= room
        return tuple(map(self.recipe_of, [rival, *[best] * has_room]))


def _saved(pictures: list[Picture] | tuple[Picture, ...]) -> float:
    return sum(1 - each.spent / each.job.evaluations for each in pictures if each.spent)
