"""Notices other nodes beside which a second run of a picture would not be like the first."""

from collections.abc import Iterator
from itertools import takewhile

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ..options import Options
from ..reporting.records import CallRecord
from .core_caches import WRAPPER_KEYS

OURS = "slipstream"
EACH_EVALUATION = (
    *(WrappersMP.PREDICT_NOISE, WrappersMP.CALC_COND_BATCH),
    *(WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL),
)
FUNCTIONS = ("model_function_wrapper", "sampler_cfg_function", "sampler_calc_cond_batch_function")
SKIPS = "another node skips part of the model's work, as a cache does. Bypass one of the two"


def why_it_cannot_repeat(patcher: ModelPatcher) -> str:
    """A second run starts inside our wrapper, so no wrapper around that one sees it begin.

    That matters if the same module also acts on each evaluation, since it then counts them.
    """
    options = patcher.model_options
    tables = patcher.wrappers, options.get("transformer_options", {}).get("wrappers", {})
    around, inside = set[str](), [options.get(name) for name in FUNCTIONS]
    for name in ("sampler_pre_cfg_function", "sampler_post_cfg_function"):
        inside += options.get(name, ())
    for table in tables:
        before = takewhile(lambda key: key != OURS, table.get(WrappersMP.SAMPLER_SAMPLE, {}))
        outer = [table[WrappersMP.SAMPLER_SAMPLE][key] for key in before if table is tables[0]]
        around |= {_module(each) for chain in outer for each in chain}
        around |= set(map(_module, _others(table, WrappersMP.OUTER_SAMPLE)))
        inside += (each for kind in EACH_EVALUATION for each in _others(table, kind))
    both = sorted(around & {_module(each) for each in inside if each})
    if not both:
        return ""
    name = both[0].replace("\\", "/").rpartition("/")[2]
    return (
        f"another node ({name}) keeps state for one sampling run, so no second run could check "
        "this picture. Bypass one of the two"
    )


def _others(table: Options, kind: str) -> Iterator[object]:
    chains = table.get(kind, {}).items()
    return (each for key, chain in chains if key not in (OURS, *WRAPPER_KEYS) for each in chain)


def _module(function: object) -> str:
    return str(getattr(getattr(function, "func", function), "__module__", ""))


def has_skipped_blocks(calls: list[CallRecord]) -> bool:
    """Tells whether calls that we let through ran under half as many blocks as others did."""
    ran = [each.blocks_run or 0 for each in calls if each.blocks_total and not each.decision.reuse]
    return bool(ran) and 2 * min(ran) < max(ran)
