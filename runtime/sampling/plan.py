"""Puts a method on a MODEL."""

from functools import partial

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ..reporting.graph import NodeOrigin
from .method import Method, Plan
from .running.wrappers import around_loading, around_sampler

KEY = "slipstream"


def plan_of(patcher: ModelPatcher) -> Plan:
    return patcher.get_attachment(KEY) or Plan()


def with_method(patcher: ModelPatcher, method: Method) -> ModelPatcher:
    """Returns a clone of the MODEL, with `method` in the place of any other in its slot."""
    method.check(patcher)
    plan = plan_of(patcher).with_method(method, NodeOrigin.of_executing_node())
    clone = patcher.clone()
    clone.set_attachments(KEY, plan)
    for kind, wrapper in (
        (WrappersMP.OUTER_SAMPLE, partial(around_loading, plan.active)),
        (WrappersMP.SAMPLER_SAMPLE, partial(around_sampler, plan)),
    ):
        clone.remove_wrappers_with_key(kind, KEY)
        clone.add_wrapper_with_key(kind, KEY, wrapper)
    return clone
