"""The ways of speeding up a workflow that a sweep tries, each as an edit of its prompt."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..api.client import Prompt
from ..batch.settling import with_plan
from ..errors import HarnessError
from ..graphs.edits import bypassed, classes_with, is_link
from ..graphs.speeding_up import sped_up
from ..graphs.values import sources

AUTO, FEWER, MULTISTEP = "Auto Cache", "Fewer steps", "Fewer steps, res_multistep"
PROFILE, LEARN = "Auto Cache with a profile", "SlipstreamLearnProfile"
NODES = {
    AUTO: "SlipstreamAutoCache",
    PROFILE: "SlipstreamAutoCache",
    "Cache-DiT": "SlipstreamCacheDiT",
    "TeaCache": "SlipstreamTeaCache",
    "EasyCache": "EasyCache",
    "LazyCache": "LazyCache",
}
SPEED_UP = "Speed Up"
METHODS = (SPEED_UP, *NODES, FEWER, MULTISTEP)
SPEEDUPS, PROFILE_SPEEDUPS = (1.5, 2, 3, 4), (1.5, 2, 3, 4, 5, 6)
STEP_INPUTS = ("steps", "start_at_step", "end_at_step", "step")
TO_THE_END = 10000  # KSamplerAdvanced's end_at_step
TIMING = "SlipstreamStepTiming"


@dataclass(frozen=True)
class Variant:
    method: str
    settings: dict[str, Any] = field(default_factory=dict)
    plan: str = ""  # Speed Up has learned this, in its carried form.

    def __str__(self) -> str:
        return " ".join([self.method, *(f"{key}={value}" for key, value in self.settings.items())])


def variants(profile: str) -> Iterator[Variant]:
    yield from (Variant(PROFILE, {"speedup": s, "profile": profile}) for s in PROFILE_SPEEDUPS)
    for method in (AUTO, FEWER, MULTISTEP):
        yield from (Variant(method, {"speedup": speedup}) for speedup in SPEEDUPS)
    yield Variant("Cache-DiT")
    forecasting = {"calibrator": "taylorseer"}
    yield from (Variant("Cache-DiT", forecasting | {"rdt": rdt}) for rdt in (0.12, 0.24))
    for run, warmup in ((1, 4), (2, 4), (3, 4), (5, 4), (8, 3), (14, 3)):
        pattern = {"rdt": 1.0, "max_continuous_cached_steps": run, "warmup": warmup}
        yield Variant("Cache-DiT", forecasting | pattern)
    for threshold, run in ((0.08, 3), (0.15, 3), (0.25, 3), (0.4, 5), (0.8, 8)):
        yield Variant("TeaCache", {"rel_l1_thresh": threshold, "max_consecutive_skips": run})
    for method in ("EasyCache", "LazyCache"):
        yield from (Variant(method, {"reuse_threshold": value}) for value in (0.1, 0.2, 0.5, 1.5))


def every_cache(object_info: dict[str, Any]) -> set[str]:
    """Returns the nodes that a sweep takes out: they change a run's result, or its time."""
    return {*classes_with(object_info, "lossy", "repeats"), *NODES.values(), "DemoInputCopy"}


def uncached(prompt: Prompt, object_info: dict[str, Any]) -> Prompt:
    return bypassed(prompt, every_cache(object_info))


def applied(prompt: Prompt, variant: Variant, object_info: dict[str, Any]) -> Prompt:
    if variant.method == SPEED_UP:
        return with_plan(sped_up(prompt, object_info, variant.settings["fidelity"]), variant.plan)
    if variant.method in (FEWER, MULTISTEP):
        return _fewer_steps(prompt, variant.settings["speedup"], variant.method == MULTISTEP)
    if variant.method == "EasyCache" and "DemoInputCopy" in object_info:
        prompt = before_samplers(prompt, "DemoInputCopy", {}, object_info)
    return before_samplers(prompt, NODES[variant.method], variant.settings, object_info)


def timed(prompt: Prompt, object_info: dict[str, Any]) -> Prompt:
    """Samples on every queue, while the models stay loaded."""
    return before_samplers(prompt, TIMING, {"always_resample": True}, object_info)


def before_samplers(
    prompt: Prompt, kind: str, settings: dict[str, Any], object_info: dict[str, Any]
) -> Prompt:
    """Puts a MODEL-to-MODEL node, with its defaults and `settings`, before every sampler."""
    if kind not in object_info:
        raise HarnessError(f"This ComfyUI does not have {kind}.")
    declared = object_info[kind]["input"]
    widgets = {**declared["required"], **declared.get("optional", {})}
    defaults = {
        name: spec[1].get("default") for name, spec in widgets.items() if "default" in spec[1]
    }
    prompt, added = copy.deepcopy(prompt), {}
    for node_id, node in prompt.items():
        gives = object_info.get(node["class_type"], {}).get("output", ())
        if is_link(node["inputs"].get("model")) and ("LATENT" in gives or "GUIDER" in gives):
            inputs = {**defaults, **settings, "model": node["inputs"]["model"]}
            added[f"{node_id}-{kind}"] = {"class_type": kind, "inputs": inputs}
            node["inputs"]["model"] = [f"{node_id}-{kind}", 0]
    if not added:
        raise HarnessError("The workflow has no sampler or guider with a MODEL input.")
    return prompt | added


def _fewer_steps(prompt: Prompt, speedup: float, multistep: bool) -> Prompt:
    prompt = copy.deepcopy(prompt)
    manual = sources(prompt, ("sigmas",), str)
    if not manual and not sources(prompt, ("steps",), int):
        raise HarnessError("The workflow has no `steps` value or list of sigmas to lower.")
    for key, name in sources(prompt, STEP_INPUTS, int):
        if 0 < (steps := prompt[key]["inputs"][name]) < TO_THE_END:
            prompt[key]["inputs"][name] = max(1, int(steps / speedup))
    for key, name in manual:
        sigmas = re.findall(r"[-+]?\d*\.?\d+", prompt[key]["inputs"][name])
        last = len(sigmas) - 1
        steps = max(1, int(last / speedup))
        kept = (sigmas[round(step * last / steps)] for step in range(steps + 1) if last > 0)
        prompt[key]["inputs"][name] = ", ".join(kept) or prompt[key]["inputs"][name]
    for key, name in sources(prompt, ("sampler_name",), str) if multistep else ():
        prompt[key]["inputs"][name] = "res_multistep"
    return prompt
