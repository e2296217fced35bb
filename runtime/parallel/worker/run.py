"""One sampling run in a worker."""

from dataclasses import replace
from typing import cast

import torch
from comfy.model_base import BaseModel
from torch.utils._pytree import tree_map_only

from ...blocks.compiling import Compile, with_higher_graph_limit
from ...blocks.runner import LocalBlockRunner, ModelCall
from ...blocks.spans import SpanSource
from ...devices import Clock
from ...models.registry import require_family
from ...models.shard_plan import ShardPlan
from ...models.twins import twin
from ...options import Options
from ..constants import Constant, compact, to_device
from ..layout import Layout
from ..messages import ForwardAnswer, ForwardRequest, Latent
from ..weights.replicated import ReplicatedWeights
from .exchange import Exchange
from .groups import Groups
from .sharding import ShardedCall, ShardedNetwork


class WorkerRun:
    def __init__(
        self,
        weights: ReplicatedWeights,
        plan: ShardPlan,
        spans: SpanSource | None,
        compile_one: Compile | None,
    ) -> None:
        model = weights.patcher.model
        self._weights, self._plan, self._spans = weights, plan, spans
        self._device, self._is_compiled = weights.patcher.load_device, compile_one is not None
        self._family, self._clock = require_family(model, "A worker"), Clock(self._device)
        self._sharded = ShardedNetwork(self._family, plan, compile_one)
        sharded = cast(BaseModel, twin(model, {"diffusion_model": self._sharded.network}))
        self._runner = LocalBlockRunner(sharded, spans, {})
        self._constants: dict[tuple[Layout, Constant], torch.Tensor] = {}
        if spans:  # imports its library now, outside a model call's timeout
            spans.check(self._family)

    def forward(self, groups: Groups, request: ForwardRequest) -> ForwardAnswer:
        clock, position = self._clock, request.position
        start, exchange = clock.mark(), Exchange(groups, clock)
        x, keywords = self._inputs(request)
        timestep, options = to_device((request.timestep, request.options), self._device)
        if position is not None:
            position = replace(position, timestep=position.timestep.to(self._device))
        self._weights.timing = exchange.timing
        self._sharded.call = shard = ShardedCall(self._family, self._plan, exchange, self._weights)

        def forward(network: torch.nn.Module, options: Options) -> torch.Tensor:
            # Not its `forward`: the host has done what that does around the wrappers.
            inner = getattr(network, self._family.inner_forward)
            return inner(
                x, timestep, control=request.control, transformer_options=options, **keywords
            )

        run = with_higher_graph_limit(forward, self._family) if self._is_compiled else forward
        options = shard.options(options, request.control)
        try:
            output, outcome = self._runner.run(ModelCall(run, options, keywords, position, shard))
        finally:  # After a mistake such as another model's prompt, the weights serve on.
            self._weights.end_call()
            del self._sharded.call
        if outcome.blocks_run and not shard.attentions:
            raise RuntimeError(
                "This ComfyUI computes this model's attention in a way that Slipstream cannot "
                "share among workers. Update Slipstream, or use Load Diffusion Model"
            )
        end = clock.mark()
        clock.wait()
        clock.note_memory()
        return ForwardAnswer(
            None if exchange.rank else compact(output),
            outcome,
            clock.milliseconds(start, end) - exchange.communication_ms(),
            shard.tokens,
            clock.peak_memory(),
            self._spans.findings if self._spans else None,
        )

    def _inputs(self, request: ForwardRequest) -> tuple[Latent, Options]:
        for constant, tensor in request.constants.items():
            if tensor is None:
                del self._constants[request.layout, constant]
            else:
                self._constants[request.layout, constant] = tensor.to(self._device)
        channels, keywords = tree_map_only(
            Constant,
            lambda key: self._constants[request.layout, key],
            (request.further_channels, request.keywords),
        )
        x = to_device(request.x, self._device)
        return x if channels is None else torch.cat([x, channels], dim=1), keywords
