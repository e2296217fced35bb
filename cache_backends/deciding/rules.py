"""Speed Up's rules: how many evaluations a picture gets, and when it is checked.

A check makes the picture by a reference run, which is delivered, and then by a faster trial run,
which is scored against it. docs/speed-up.md gives the same rules in a user's words, and
harness/benchmarks/trials/replay.py measures what each is worth.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from .choosing import Estimate, comparable, estimates, falls_short, near
from .records import Account, FastRun, Recipe, Score, Settings


@dataclass(frozen=True)
class Rules:
    # One picture in ten may be under the fidelity. It aims lower, since the cheapest of many
    # estimates tends to be a lucky one.
    share_under: float = 0.06
    draft_db: float = 22.0  # Above this fidelity, pictures must also keep `least_detail`.
    least_detail: float = 0.9
    least_for_half: int = 18  # From this many evaluations on, a half run can be the reference.
    half_db: float = 30.0  # Up to this fidelity, it is so before anything is known.
    first_scores: int = 2  # Checks are due until this many of its own scores count.
    # A check is also due while half the margin would allow this share of today's evaluations.
    # The replay's few pictures show no gain by this. Real ones with a very low score do.
    hope_if_plain: float = 0.8
    hope_if_fast: float = 0.6
    # Where the account cannot pay and it takes over this share, a half run is the reference.
    slow_share: float = 0.55
    rare_share: float = 0.03  # Otherwise a check is due once it is this share of unchecked work.
    savings_share: float = 0.5  # Checks may spend one plain run, and this share of the savings.
    decodes: float = 1.0  # A check's two decodes count as this many evaluations.
    dearest_picture: float = 1.5  # No picture takes more than this many plain runs.
    enough_scores: int = 8  # With this many near scores, it needs no plan and no half run.


@dataclass(frozen=True)
class Advice:
    first: Recipe
    trial: Recipe | None = None
    most: float = 0.0  # The two may take this many evaluations, even if forecasts fail.


@dataclass(frozen=True)
class Adviser:
    settings: Settings
    fidelity: float
    target: float  # This sampler must keep so many dB for the picture to have its fidelity.
    scores: Sequence[Score] = ()
    recent: Sequence[FastRun] = ()  # These runs were not checked.
    account: Account = field(default_factory=Account)
    carried: Sequence[Score] = ()  # These scores came in a plan.
    least: int = 2  # No run can have fewer evaluations.
    rules: Rules = Rules()

    def advice(self) -> Advice:
        rules, account, count = self.rules, self.account, self.settings.evaluations
        half = self._check_by_half_run()
        if not account.plain and count >= rules.least_for_half:
            # A model's first picture is never slower than a plain one.
            is_blind = not self.known and self.fidelity <= rules.half_db
            return half if half and is_blind else Advice(self.choice)
        if account.checks - account.saved > account.largest + rules.rare_share * account.plain:
            return Advice(self.plain)  # Runs that had to start over have overdrawn the account.
        whole = self._check(count * rules.dearest_picture)
        paid = self._check(self.affordable(self.choice.evaluations))
        if paid and len(set(self.known) & set(self.scores)) < rules.first_scores:
            return paid
        share = rules.hope_if_plain if self.choice == self.plain else rules.hope_if_fast
        is_in_doubt = self._hope.evaluations <= share * self.choice.evaluations
        if is_in_doubt and paid and whole and paid.trial == whole.trial:
            return paid
        is_slow = self.choice.evaluations > rules.slow_share * count
        has_few = self.known and len(near(self.settings, self.scores)) < rules.enough_scores
        if half and is_slow and has_few and self._hope.evaluations <= half.first.evaluations:
            return half
        if whole and self._cost(whole) <= rules.rare_share * account.unchecked / self._size:
            return whole
        return Advice(self.choice)

    @cached_property
    def choice(self) -> Recipe:
        """It is the cheapest way that keeps the promise."""
        return self._cheapest(lambda each: each.safe) if self.known else self.plain

    def affordable(self, usual: float) -> float:
        """Returns how many evaluations a picture and its check may take, in place of `usual`."""
        rules, account, count = self.rules, self.account, self.settings.evaluations
        credit = rules.savings_share * account.saved
        # A plan is carried so that a new server is fast at once, and that must earn its checks.
        if set(self.known) <= set(self.scores) or self.choice == self.plain:
            credit += max(account.largest, count * self._size)
        left = (credit - account.checks) / self._size - rules.decodes
        return min(usual + left, count * rules.dearest_picture)

    def likely_decibels(self, finished: FastRun) -> float | None:
        """Under the target, the picture is sampled again if that is affordable."""
        if not self.known:
            return None
        return estimates([*self.known, *self.recent], [finished])[0].median

    def _check_by_half_run(self) -> Advice | None:
        """It takes less than a plain run. A trial near its own budget would share its errors."""
        settings, count = self.settings, self.settings.evaluations
        trial = min(self._hope.evaluations, count * 3 // 8) if self.known else count // 4
        can_forecast = not (settings.adds_noise or settings.magnifies_misses)
        if not can_forecast or count < self.rules.least_for_half or trial < self.least:
            return None
        half, faster = (Recipe(kind="default", evaluations=n) for n in (count // 2, trial))
        return Advice(half, faster, count)

    def _check(self, most: float) -> Advice | None:
        """The trial is the run that it hopes for, or the nearest that fits into `most`."""
        room = most - self.plain.evaluations + 1  # The two runs share their first evaluation.
        budgets = [each.evaluations for each in self.estimates if each.evaluations <= room]
        if not budgets:
            return None
        budget = min(self._hope.evaluations, max(budgets))
        return Advice(self.plain, Recipe(kind="default", evaluations=budget), most)

    def _cost(self, check: Advice) -> float:
        evaluations = sum(each.evaluations for each in (check.first, check.trial) if each) - 1
        return evaluations + self.rules.decodes - self.choice.evaluations

    @cached_property
    def _hope(self) -> Recipe:
        """It would be the choice with half the margin."""
        return self._cheapest(lambda each: (each.safe + each.median) / 2)

    def _cheapest(self, decibels: Callable[[Estimate], float]) -> Recipe:
        is_draft = self.fidelity <= self.rules.draft_db
        for each in self.estimates:
            is_sharp = is_draft or each.detail >= self.rules.least_detail
            if decibels(each) >= self.target and is_sharp:
                return Recipe(kind="default", evaluations=each.evaluations)
        return self.plain

    @cached_property
    def estimates(self) -> list[Estimate]:
        """The cheapest comes first. Beyond three quarters of a long run, little is saved."""
        count = self.settings.evaluations
        budgets = range(max(2, self.least), min(count, max(12, count * 3 // 4 + 1)))
        runs = [FastRun(settings=self.settings, kind="default", evaluations=n) for n in budgets]
        return estimates([*self.known, *self.recent], runs, self.rules.share_under)

    @cached_property
    def known(self) -> list[Score]:
        """Scores from a plan, or against a half run, give way to its own against plain runs."""
        stored = comparable(self.scores, self.settings)
        own = [each for each in stored if not each.against_half]
        others = dict.fromkeys((*comparable(self.carried, self.settings), *stored))
        doubtful = [each for each in others if each not in own]
        if not doubtful or len(near(self.settings, own)) >= self.rules.enough_scores:
            return own
        return own if falls_short(own, doubtful) else [*doubtful, *own]

    @cached_property
    def plain(self) -> Recipe:
        return Recipe(kind="plain", evaluations=self.settings.evaluations)

    @property
    def _size(self) -> float:
        return 2**self.settings.size
