"""Runs the guider for a step policy, and notices when it asks the model something new.

cfg, the conditionings in use and other nodes' patches are all settled inside the guider. So a
skipped evaluation gets a dry run: the guider runs as usual, on the model's last answers.
"""

from collections.abc import Hashable

import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ....cache_backends.jumps import JumpCounter
from ...options import Options, with_wrapper
from ...sampling.method import Evaluation
from ...sampling.rehearsal import after_hooks
from ...sampling.running.model_calls import DRY_RUN

KEY = "slipstream_requests"
POST_CFG = "sampler_post_cfg_function"


class RequestHistory:
    """What the evaluations of one run have asked of the model so far."""

    def __init__(self, sampler_hooks: list[int]) -> None:
        self.sampler_hooks, self.reads_uncond = iter(sampler_hooks), any(sampler_hooks)
        self.can_dry_run = True
        self.answers: dict[Hashable, list[torch.Tensor]] = {}
        self._cfg = JumpCounter()
        self._last: Hashable = None

    def is_new(self, batches: set[Hashable], cfg: object) -> bool:
        last, self._last = self._last, (frozenset(batches), self._cfg.count(cfg))
        return last is not None and last != self._last


class GuiderRequest:
    def __init__(self, history: RequestHistory, options: Options, evaluation: Evaluation) -> None:
        self._history, self._options, self._evaluation = history, options, evaluation
        hooks = options.get(POST_CFG, [])
        first = len(hooks) - next(history.sampler_hooks)  # the sampler adds its own last
        self._other_hooks, self._sampler_hooks = hooks[:first], hooks[first:]
        self._has_changed: bool | None = None
        self._batches: set[Hashable] = set()
        self._cfg: object = None
        self._uncond: list[torch.Tensor] = []

    def compute(self, x: torch.Tensor) -> torch.Tensor:
        self._history.answers.clear()
        denoised = self._evaluation.compute(x, self._watched_options())
        if self._has_changed is None:
            self._has_changed = self._history.is_new(self._batches, self._cfg)
        uncond, self._uncond = self._uncond or [denoised], []
        return torch.stack([denoised, *uncond]) if self._history.reads_uncond else denoised[None]

    def has_changed(self, x: torch.Tensor) -> bool:
        if self._has_changed is None and self._history.can_dry_run:
            try:
                self._evaluation.dry_run(x, self._watched_options())
                self._has_changed = self._history.is_new(self._batches, self._cfg)
            except Exception:  # a guider that needs the model itself; real evaluations still tell
                self._history.can_dry_run = False
            self._uncond = []
        return bool(self._has_changed)

    def hand_over(self, prediction: torch.Tensor) -> torch.Tensor:
        return after_hooks(self._sampler_hooks, prediction[0], prediction[-1])

    def _watched_options(self) -> Options:
        transformer = with_wrapper(
            self._options.get("transformer_options", {}),
            WrappersMP.CALC_COND_BATCH,
            KEY,
            self._watch_batch,
            outermost=True,
        )
        return {
            **self._options,
            "transformer_options": transformer,
            POST_CFG: [*self._other_hooks, self._watch_cfg],
        }

    def _watch_batch(
        self,
        executor: WrapperExecutor,
        model: torch.nn.Module,
        conds: list[list[Options] | None],
        x: torch.Tensor,
        sigma: torch.Tensor,
        options: Options,
    ) -> list[torch.Tensor]:
        transformer = options.get("transformer_options", {})
        replaced = transformer.get("patches_replace", {})
        batch = (
            tuple(tuple(cond.get("uuid") for cond in group or ()) for group in conds),
            frozenset((kind, len(fns)) for kind, fns in transformer.get("patches", {}).items()),
            frozenset((kind, block) for kind, blocks in replaced.items() for block in blocks),
        )
        self._batches.add(batch)
        answers = self._history.answers
        if DRY_RUN not in transformer:
            answers[batch, x.shape] = executor(model, conds, x, sigma, options)
        return list(answers.get((batch, x.shape)) or (x.clone() for _ in conds))

    def _watch_cfg(self, results: Options) -> torch.Tensor:
        self._cfg, self._uncond = results.get("cond_scale"), [results["uncond_denoised"]]
        return results["denoised"]
