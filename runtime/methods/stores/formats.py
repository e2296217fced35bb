"""The typed form of a profile, of Speed Up's file and of a plan."""

from typing import Annotated, TypeVar

from pydantic import Field

from ....cache_backends.deciding.learned import Learned, PlanPart, Weights
from ...reporting.formats import PLAN, PROFILE, SPEED_UP, Header, read_typed
from . import migration

MOST_MODELS_IN_A_PLAN = 8


class StoredProfile(Header, Learned):
    pass


class StoredLearning(Header, Learned):
    weights: Weights


class StoredPlan(Header):
    parts: Annotated[tuple[PlanPart, ...], Field(min_length=1, max_length=MOST_MODELS_IN_A_PLAN)]


Form = TypeVar("Form", StoredProfile, StoredLearning, StoredPlan)
FORMATS = {
    StoredProfile: (PROFILE, migration.profile),
    StoredLearning: (SPEED_UP, migration.store),
    StoredPlan: (PLAN, migration.plan),
}


def parsed(content: bytes, form: type[Form]) -> Form:
    """Reads any version. Raises a ValueError that says what is wrong."""
    name, migrate = FORMATS[form]
    return read_typed(content, name, form, migrate)
