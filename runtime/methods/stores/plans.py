"""The text in Speed Up's `plan` input.

A plan is "pinned:" or "carried:", and then a `slipstream.plan` as compressed JSON in Base64. A
carried plan repeats its own pictures, and adds to what is known. A pinned one must fit, and is
followed with no learning.
"""

import base64
import zlib
from collections.abc import Iterable
from functools import lru_cache

from ....cache_backends.deciding.learned import MOST_PICTURES, PlanPart, Weights
from ...options import CARRIED, PINNED
from ...reporting.formats import NEWEST, PLAN, FromNewerVersion
from .formats import MOST_MODELS_IN_A_PLAN, StoredPlan, parsed
from .identity import are_alike

MOST_BYTES = 16_000_000


@lru_cache(8)  # Each tile of an upscale asks again.
def parts_in(text: str) -> tuple[PlanPart, ...]:
    """Raises a ValueError that says what is wrong with the text, which may be anyone's."""
    if not (text := "".join(text.split())):
        return ()
    try:
        if not text.startswith((PINNED, CARRIED)):
            raise ValueError(f"it starts with neither {PINNED!r} nor {CARRIED!r}")
        packed, unpacker = base64.b64decode(text.partition(":")[2]), zlib.decompressobj()
        content = unpacker.decompress(packed, MOST_BYTES)
        if not unpacker.eof:
            raise ValueError("it is cut short, or too large")
        return joined(parsed(content, StoredPlan).parts)
    except (ValueError, zlib.error) as error:
        remedy = "" if isinstance(error, FromNewerVersion) else " Empty it."
        raise ValueError(f"Speed Up cannot read its plan input ({error}).{remedy}") from error


def packed(parts: tuple[PlanPart, ...]) -> str:
    plan = StoredPlan(format=PLAN, version=NEWEST[PLAN], parts=parts[-MOST_MODELS_IN_A_PLAN:])
    return base64.b64encode(zlib.compress(plan.model_dump_json().encode())).decode()


def part_for(parts: Iterable[PlanPart], weights: Weights) -> PlanPart | None:
    return next((part for part in parts if are_alike(part.weights, weights)), None)


def joined(parts: Iterable[PlanPart]) -> tuple[PlanPart, ...]:
    """Returns one part for each model. Of two pins for the same conditions, the later stays."""
    found: list[PlanPart] = []
    for part in parts:
        if earlier := part_for(found, part.weights):
            found.remove(earlier)
            pins = {(pin.conditions, pin.target): pin for pin in (*earlier.pins, *part.pins)}
            kept = tuple(pins.values())[-MOST_PICTURES:]
            part = part.after(earlier).model_copy(update={"pins": kept})
        found.append(part)
    return tuple(found)


def knowledge_in(part: PlanPart) -> PlanPart:
    """Leaves out how it sampled."""
    return PlanPart(weights=part.weights, scores=part.scores)
