"""Carries a model call's cache down through ComfyUI to the remote model, and its outcome back."""

from dataclasses import dataclass, replace

import torch

from .....cache_backends.decision import Decision, Reason
from ....blocks.runner import ModelCall
from ....blocks.spans import CallPosition, SpanSource
from ....models.family import Family
from ....reporting.records import CallOutcome, WorkerUse
from ...layout import Layout
from ...messages import ForwardAnswer

# Keys of transformer_options.
REMOTE_CALL, LANE = "slipstream_remote_call", "slipstream_lane"
WHY_NOT_SPLIT = "slipstream_why_not_split"


@dataclass
class RemoteCall:
    spans: SpanSource | None
    position: CallPosition | None
    outcome: CallOutcome | None = None  # once the workers have answered

    def take(
        self,
        answers: list[ForwardAnswer],
        layout: Layout,
        lane: int,
        elapsed_ms: float,
        note: str | None,
    ) -> None:
        computing_ms = sum(answer.computing_ms for answer in answers) / len(answers)
        # Lanes run at once, so each accounts for its share of the step.
        communication_ms = max(0.0, elapsed_ms - computing_ms) / layout.lanes
        peaks = dict(zip(layout.ranks(lane), (a.peak_memory for a in answers), strict=True))
        first = answers[0]
        times = (elapsed_ms / layout.lanes, computing_ms * layout.work_of_a_lane)
        tokens = first.tokens if layout.ulysses * layout.ring > 1 else None
        use = WorkerUse(communication_ms, str(layout), peaks, *times, tokens, note)
        self.outcome = replace(first.outcome, workers=use)
        if self.spans and first.findings:
            self.spans.findings.update(first.findings)


@dataclass(frozen=True)
class RemoteBlockRunner:
    family: Family
    spans: SpanSource | None

    def run(self, call: ModelCall) -> tuple[torch.Tensor, CallOutcome]:
        remote = RemoteCall(self.spans, call.position)
        output = call.forward(self.family.network, {**call.options, REMOTE_CALL: remote})
        if remote.outcome is not None:
            return output, remote.outcome
        # A wrapper in the host answered in the model's place.
        total = len(self.family.blocks) + self.family.unhooked_blocks(call.keywords)
        return output, CallOutcome(Decision(Reason.NO_CACHE), None, total, WorkerUse(0.0, None, {}))
