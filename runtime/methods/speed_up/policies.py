"""Builds the step policy for one of Speed Up's kinds of plan."""

from ....cache_backends.auto.default import default_policy
from ....cache_backends.auto.policy import StepPolicy
from ....cache_backends.profiles.planning import EvaluationPlan, Planner
from ....cache_backends.profiles.policy import ProfilePolicy, Reserve
from ....cache_backends.profiles.profile import Entry
from ....cache_backends.speed_up.lesson import Kind
from ...sampling.job import SamplingJob
from ..auto_cache.conditions import bands_of, response_of


def planner_for(job: SamplingJob, entry: Entry) -> Planner:
    return Planner(entry.statistics, job.rehearsal.schedule, response_of(job), entry.changes)


def policy_for(
    job: SamplingJob,
    kind: Kind,
    budget: int,
    plan: EvaluationPlan | None,
    changes: tuple[int, ...] | None = None,
    reserve: Reserve | None = None,
) -> StepPolicy:
    schedule, response = job.rehearsal.schedule, job.rehearsal.response
    if plan is None or response is None:
        return default_policy(schedule, response, budget, job.mask, kind == "shorter")
    return ProfilePolicy(plan, schedule, response, bands_of(job), job.mask, changes, reserve)
