"""Runs the guider for a step policy, exactly once for each of the sampler's evaluations.

Other nodes' code lives in the guider, and may keep state. So a skipped evaluation is answered
below it: each conditioning gets the policy's forecast, plus its own offset from the guided
prediction, extrapolated from the last two real evaluations. No hook is added. If the policy later
wants the evaluation computed, only the model runs, and `GuiderMix` stands in for the guider.
"""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.samplers
import torch
from comfy.model_base import BaseModel
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ....cache_backends.guidance import GuiderMix
from ...options import Options, with_wrapper
from ...sampling.method import Evaluation

KEY = "slipstream_requests"
POST_CFG, WINDOWS = "sampler_post_cfg_function", "context_handler"
LONGEST_REACH = 1.5  # An offset is extrapolated for at most this many times the gap before it.
LEAST_DEPARTURE, LARGEST_DEPARTURE = 0.02, 0.25  # They are shares of a velocity.
ERRATIC = "a guider or cfg node changes the answer too much from step to step"

Conds = list[list[Options]]  # ComfyUI puts None for a conditioning that it leaves out.
Answers = dict[Hashable, list[torch.Tensor]]  # It has a tensor for each conditioning of each batch.


@dataclass
class GuiderHistory:
    """What the evaluations of one run have shown of its guider."""

    reads_uncond: bool
    # The first evaluation's answers are known where a job is sampled again.
    first_answers: Answers = field(default_factory=dict)
    keeps_first_answers: bool = False
    kept_answers: Answers = field(default_factory=dict)
    is_hidden: bool = False  # The guider calls the model in a way that cannot be answered for it.
    gave_up: str = ""  # It says why every evaluation from here on is computed.
    offsets: deque[tuple[float, Answers]] = field(default_factory=lambda: deque(maxlen=2))
    _mixes: list[GuiderMix] = field(default_factory=list)
    _batches: list[Hashable] | None = None
    # Perp-Neg weighs the answers by what they hold, which shows at the second real evaluation.
    # Such a mix jumps on forecasts, with no change in what is asked.
    _is_moving: bool = False

    def is_new(self, batches: list[Hashable], mix: GuiderMix | None, is_real: bool) -> bool:
        """Tells whether the model is asked something else than on the evaluation before."""
        is_first, mixes = self._batches is None, self._mixes[-2:]
        is_other = batches != self._batches or any(each.is_still for each in mixes[-1:])
        self._batches, self._mixes = batches, [*([] if is_other else mixes), *filter(None, [mix])]
        if is_other or mix is None or not mixes:
            return is_other and not is_first
        has_jumped = (mix.has_rest or not self._is_moving) and mix.has_jumped(mixes)
        if is_real and len(self.offsets) == 1:
            self._is_moving = not mix.equals(mixes[-1])
        return has_jumped

    def forecast(self, batch: Hashable, time: float, guided: torch.Tensor) -> list[torch.Tensor]:
        """Returns each conditioning's forecast, or none for a batch that has to be computed."""
        known = [(then, offsets[batch]) for then, offsets in self.offsets if batch in offsets]
        if not known:
            return []
        (before, older), (last, newer) = known[0], known[-1]
        reach = min(max((last - time) / (before - last), 0), LONGEST_REACH) if before > last else 0
        return [guided + time * a.lerp(b, 1 + reach) for a, b in zip(older, newer, strict=True)]


@dataclass(frozen=True)
class Batch:
    """One call of ComfyUI's `calc_cond_batch`, kept so that it can be made again."""

    key: Hashable
    compute: Callable[[torch.Tensor, torch.Tensor], list[torch.Tensor]]
    sigma: torch.Tensor
    offset: torch.Tensor | float  # It leads from the guider's latent to this call's.


class GuidedEvaluation:
    """One of the sampler's evaluations, which a policy sees through `GuiderRequest`s."""

    def __init__(
        self, history: GuiderHistory, evaluation: Evaluation, options: Options, sampler_hooks: int
    ) -> None:
        self._history, self._evaluation = history, evaluation
        hooks = options.get(POST_CFG, [])
        first = len(hooks) - sampler_hooks  # A cfg_pp sampler adds its own hooks last.
        self._sampler_hooks, self._options = hooks[first:], options
        if sampler_hooks:  # They must see the policy's prediction, so a recorder takes their place.
            self._options = {**options, POST_CFG: [*hooks[:first], self._record]}
        self.has_run, self._sigma = False, 0.0
        self.best: torch.Tensor | None = None  # It is the latest word on the denoised latent.
        self.departure: torch.Tensor | None = None  # The guider added this to a forecast.
        self._hook_arguments: Options = {}
        self._batches: list[Batch] = []
        self._fresh: Answers = {}  # The guider needed these, though a forecast was wanted.
        self._mix: GuiderMix | None = None
        self._rest: torch.Tensor | float = 0.0

    def run(
        self, x: torch.Tensor, sigma: float, scale: float, forecast: torch.Tensor | None
    ) -> tuple[torch.Tensor, bool]:
        """Runs the guider. Returns its prediction, and whether it asked for something new."""
        history, answers = self._history, {}
        if forecast is not None and history.is_hidden:
            return forecast, bool(history.gave_up)
        self.has_run, self._sigma, self._batches, calls = True, sigma, [], self._evaluation.calls
        expected_calls = calls()

        def answer(
            _: WrapperExecutor, model: BaseModel, conds: Conds, latent: torch.Tensor, *rest: Any
        ) -> list[torch.Tensor]:
            nonlocal expected_calls
            batch, before = self._batch(model, conds, latent, x, *rest), calls()
            found = [each.clone() for each in history.first_answers.get(batch.key, ())]
            if forecast is not None and not found and not history.gave_up:
                found = history.forecast(batch.key, sigma / scale, forecast[0])
            if not found:
                found = batch.compute(latent, batch.sigma)
                self._fresh |= {} if forecast is None else {batch.key: found}
            expected_calls += calls() - before
            answers[batch.key], given = found, iter(found)
            history.is_hidden |= latent.shape != x.shape
            # ComfyUI answers a missing conditioning with zeros. Hooks may write to any answer.
            return [next(given).clone() if cond else torch.zeros_like(latent) for cond in conds]

        denoised = self._evaluation.at_sigma(sigma, x, self._leading_to(answer))
        history.is_hidden |= calls() > expected_calls
        if history.keeps_first_answers:
            history.kept_answers, history.keeps_first_answers = answers, False
        history.first_answers = {}
        found, is_new = self._observe(x, sigma / scale, scale, answers, denoised, forecast is None)
        if forecast is not None and not (is_new or self._fresh) and self.has_rest:
            self._note_departure(found[0] - forecast[0], x / scale - forecast[0])
        return found, is_new or (forecast is not None and bool(history.gave_up))

    @property
    def has_rest(self) -> bool:
        """Tells whether the guider does more than mix the model's answers."""
        return bool(self._mix and self._mix.has_rest)

    def _note_departure(self, departure: torch.Tensor, length: torch.Tensor) -> None:
        """Plain CFG makes the forecast of forecast answers. A guider with a memory may not."""
        share = float(departure.norm() / length.norm())
        if share > LARGEST_DEPARTURE:
            self._history.gave_up = ERRATIC
        elif share > LEAST_DEPARTURE:
            self.departure = departure

    def compute_again(self, x: torch.Tensor, sigma: float, scale: float) -> torch.Tensor:
        """Runs only the model, for an evaluation whose guider has run."""
        if self._mix is None:
            return self.run(x, sigma, scale, None)[0]
        fresh, self._fresh = self._fresh, {}

        def compute() -> Answers:
            return {
                batch.key: fresh.get(batch.key)
                or batch.compute(x + batch.offset, batch.sigma * (sigma / self._sigma))
                for batch in self._batches
            }

        answers = self._evaluation.recorded(compute)
        prediction = self._mix.applied(x, scale, _listed(answers)) + self._rest
        self._keep_offsets(sigma / scale, answers, prediction[0])
        return prediction

    def hand_over(self, x: torch.Tensor, prediction: torch.Tensor) -> torch.Tensor:
        """Returns the denoised latent, after showing the sampler's hooks the negative prompt's."""
        arguments, self._hook_arguments, self._fresh = self._hook_arguments, {}, {}
        # With no negative pass, a sampler takes the positive answer in its place.
        name = "cond_denoised" if arguments.get("uncond", True) is None else "uncond_denoised"
        arguments = {"uncond": [], **arguments, name: prediction[-1], "input": x}
        denoised = prediction[0]
        for hook in self._sampler_hooks:
            denoised = hook({**arguments, "denoised": denoised})
        return denoised

    def _observe(
        self,
        x: torch.Tensor,
        time: float,
        scale: float,
        answers: Answers,
        denoised: torch.Tensor,
        is_real: bool,
    ) -> tuple[torch.Tensor, bool]:
        history, listed, seen = self._history, _listed(answers), self._hook_arguments
        parts = [denoised]
        if history.reads_uncond:
            name = "cond_denoised" if seen.get("uncond", True) is None else "uncond_denoised"
            parts.append(seen.get(name, [denoised, *listed[:2]][-1]))
        prediction = torch.stack(parts)
        if listed and not history.is_hidden:
            self._mix = mix = GuiderMix.fitted(x, scale, listed, prediction)
            self._rest = prediction - mix.applied(x, scale, listed) if mix.has_rest else 0.0
        if has_changed := history.is_new(list(answers), self._mix, is_real):
            history.offsets.clear()
        if is_real or self._fresh:
            self._keep_offsets(time, answers, denoised)
        return prediction, has_changed

    def _keep_offsets(self, time: float, answers: Answers, guided: torch.Tensor) -> None:
        if self._mix is None or self._mix.is_still:
            return
        zero = guided.new_zeros(())  # It spares two latents at cfg 1.
        offsets = {
            key: [zero if self._mix.is_unguided else (each - guided) / time for each in found]
            for key, found in answers.items()
        }
        self._history.offsets.append((time, offsets))

    def _leading_to(self, answer: Callable[..., object]) -> Options:
        """Returns options under which `answer` gets whole latents, before any context windows."""
        kind, transformer = WrappersMP.CALC_COND_BATCH, self._options.get("transformer_options", {})
        transformer = with_wrapper(transformer, kind, KEY, answer, outermost=True)
        options = {key: value for key, value in self._options.items() if key != WINDOWS}
        return {**options, "transformer_options": transformer}

    def _batch(
        self,
        model: BaseModel,
        conds: Conds,
        latent: torch.Tensor,
        x: torch.Tensor,
        sigma: torch.Tensor,
        options: Options,
    ) -> Batch:
        transformer = options["transformer_options"]
        chain = dict(transformer["wrappers"][WrappersMP.CALC_COND_BATCH])
        del chain[KEY]
        wrappers = {**transformer["wrappers"], WrappersMP.CALC_COND_BATCH: chain}
        options = {**options, "transformer_options": {**transformer, "wrappers": wrappers}}
        options |= {WINDOWS: self._options[WINDOWS]} if WINDOWS in self._options else {}
        replaced = transformer.get("patches_replace", {})
        key = (
            len(self._batches),
            tuple(tuple(cond.get("uuid") for cond in group or ()) for group in conds),
            frozenset((kind, len(fns)) for kind, fns in transformer.get("patches", {}).items()),
            frozenset((kind, block) for kind, blocks in replaced.items() for block in blocks),
        )

        def compute(latent: torch.Tensor, sigma: torch.Tensor) -> list[torch.Tensor]:
            found = comfy.samplers.calc_cond_batch(model, conds, latent, sigma, options)
            return [each for each, cond in zip(found, conds, strict=True) if cond]

        is_moved = latent is not x and latent.shape == x.shape
        self._batches.append(Batch(key, compute, sigma, latent - x if is_moved else 0.0))
        return self._batches[-1]

    def _record(self, arguments: Options) -> torch.Tensor:
        self._hook_arguments = arguments
        return arguments["denoised"]


def _listed(answers: Answers) -> list[torch.Tensor]:
    return [each for found in answers.values() for each in found]


@dataclass
class GuiderRequest:
    """An evaluation as a step policy sees it, at the sampler's sigma or at one of its own."""

    evaluation: GuidedEvaluation
    sigma: float
    scale: float
    has_changed: bool = False

    def at(self, sigma: float, scale: float) -> "GuiderRequest":
        return replace(self, sigma=sigma, scale=scale)

    def compute(self, x: torch.Tensor) -> torch.Tensor:
        if self.evaluation.has_run:
            prediction = self.evaluation.compute_again(x, self.sigma, self.scale)
        else:
            prediction, self.has_changed = self.evaluation.run(x, self.sigma, self.scale, None)
        self.evaluation.best = prediction[0]
        return prediction

    def skip(self, x: torch.Tensor, forecast: torch.Tensor) -> None:
        if not self.evaluation.has_run:
            _, self.has_changed = self.evaluation.run(x, self.sigma, self.scale, forecast)
        self.evaluation.best = forecast[0]
