"""The example of docs/contributing.md, as a node pack of its own."""

from dataclasses import dataclass

from comfy_api.latest import ComfyExtension, io

from slipstream.cache_backends.decision import Decision, Reason
from slipstream.nodes.inputs import model_input
from slipstream.runtime.reporting.records import method_report
from slipstream.runtime.sampling.method import Method, MethodRun, Role
from slipstream.runtime.sampling.plan import with_method


@dataclass(frozen=True)
class Repeat(Method):
    slot, role = "repeat", Role.LOSSY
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


class ApplyRepeat(io.ComfyNode):
    @classmethod
    def define_schema(cls):
        inputs = [model_input(Repeat, "Any model."), io.Int.Input("every", default=2, min=2)]
        return io.Schema("Repeat", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model, every):
        return io.NodeOutput(with_method(model, Repeat(every)))


class RepeatExtension(ComfyExtension):
    async def get_node_list(self):
        return [ApplyRepeat]


def comfy_entrypoint():
    return RepeatExtension()
