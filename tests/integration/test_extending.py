"""A new speed-up and a new family need no change in runtime/. docs/architecture.md shows both."""

from dataclasses import dataclass

import pytest

from slipstream.cache_backends.decision import Decision, Reason
from slipstream.runtime.methods.teacache import TeaCacheConfig, TeaCacheMethod
from slipstream.runtime.models.family import DOUBLE, Family
from slipstream.runtime.models.registry import FAMILIES
from slipstream.runtime.reporting.records import method_report
from slipstream.runtime.sampling.method import Method, MethodRun
from slipstream.runtime.sampling.plan import with_method
from support.models import cache_dit, sample, shared_model, teacache
from support.zoo import job_for, specimen_model


@dataclass(frozen=True)
class Repeat(Method):
    slot = "repeat"
    every: int

    def start(self, job, memory):
        return RepeatRun(self.every)


class RepeatRun(MethodRun):
    def __init__(self, every):
        self.every, self.count, self.last = every, 0, None

    def evaluate(self, evaluation, x, options):
        self.count += 1
        if self.count % self.every:
            self.last = evaluation.compute(x, options)
        else:
            evaluation.record.decide(Decision(Reason.FORECAST))
        return self.last

    def report(self, timeline, latent):
        return method_report(f"Repeat: repeated {self.count // self.every} steps.")


class Cosmos(Family):
    name = "Toy Cosmos"
    classes = ("cosmos.predict2.MiniTrainDIT",)
    stacks = {DOUBLE: "blocks"}  # noqa: RUF012
    parameters = {DOUBLE: {"img": "x_B_T_H_W_D"}}  # noqa: RUF012


def test_a_new_speed_up(caplog):
    model = shared_model("wan")
    with caplog.at_level("INFO"):
        plain, repeated = sample(model), sample(with_method(model, Repeat(3)))
    assert repeated.reused_steps == [2, 5]
    assert repeated.blocks == repeated.run["blocks_run"] == plain.blocks * 2 // 3
    assert 0 < repeated.error(plain) < 0.5
    assert repeated.run["repeat"] == {"message": "Repeat: repeated 2 steps.", "warning": False}
    assert "Slipstream Repeat: repeated 2 steps." in caplog.text


def test_a_plan_holds_several_methods():
    both = sample(teacache(with_method(shared_model("wan"), Repeat(5))), 12)
    assert {"forecast", "below_threshold"} <= {call["reason"] for call in both.calls}
    assert both.blocks == both.run["blocks_run"]
    assert both.run["repeat"] and both.run["cache"]


def test_two_methods_cannot_both_skip_blocks():
    class Second(TeaCacheMethod):
        slot = "second"

    with pytest.raises(ValueError, match="Cache-DiT and TeaCache would both skip"):
        sample(with_method(cache_dit(shared_model("wan")), Second(TeaCacheConfig())))


def test_a_new_family(cached):
    model, job = specimen_model("Cosmos Predict2"), job_for("Cosmos Predict2")
    FAMILIES.append(Cosmos)
    try:
        never, often = sample(cached(model, 1e-9), **job), sample(cached(model), **job)
    finally:
        FAMILIES.remove(Cosmos)
    assert never.equals(sample(model, **job))
    assert often.run["model"]["family"] == "Toy Cosmos"
    assert often.blocks == often.run["blocks_run"] < never.blocks
    assert "not a known one" not in often.message
