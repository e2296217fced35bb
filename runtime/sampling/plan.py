"""The methods that nodes have put on a MODEL."""

from dataclasses import dataclass
from functools import partial

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ..reporting.graph import NodeOrigin
from .method import Method
from .running.wrappers import around_loading, around_sampler

KEY = "slipstream"


@dataclass(frozen=True)
class Plan:
    methods: dict[str, Method]  # by slot. The first is outermost around an evaluation
    origins: dict[str, NodeOrigin]  # by slot, the node that added the method


def plan_of(patcher: ModelPatcher) -> Plan:
    return patcher.get_attachment(KEY) or Plan({}, {})


def with_method(patcher: ModelPatcher, method: Method) -> ModelPatcher:
    """A clone of the MODEL, with `method` in the place of any other in its slot."""
    method.check(patcher)
    earlier = plan_of(patcher)
    plan = Plan(
        {**earlier.methods, method.slot: method},
        {**earlier.origins, method.slot: NodeOrigin.of_executing_node()},
    )
    off = {slot for each in plan.methods.values() for slot in each.turns_off}
    active = {slot: each for slot, each in plan.methods.items() if slot not in off}
    clone = patcher.clone()
    clone.set_attachments(KEY, plan)
    for kind, wrapper in (
        (WrappersMP.OUTER_SAMPLE, partial(around_loading, active)),
        (WrappersMP.SAMPLER_SAMPLE, partial(around_sampler, active, plan.origins)),
    ):
        clone.remove_wrappers_with_key(kind, KEY)
        clone.add_wrapper_with_key(kind, KEY, wrapper)
    return clone
