"""Learns what a sampler will do by running it on a latent of a few numbers, with no model.

A sampler that adds no noise is linear in the model's velocities. So if the j-th is the j-th unit
vector, the latent at any evaluation lists how much of each earlier one it holds. Two more runs, on
no velocities and on random ones, show whether this sampler is such a one.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from comfy.samplers import KSAMPLER, CFGGuider

from ...cache_backends.auto.policy import EvaluationSchedule
from ..devices import drawing_from, random_state
from ..options import Options
from .streams import all_conds, control_ranges

MOST_EVALUATIONS = 1200  # the response is quadratic in them
MOST_EVALUATIONS_A_STEP = 20
MOST_HISTORY = 4  # earlier velocities that a multistep sampler keeps
TOLERANCE = 1e-3
# The debt is divided by the last answer's weight in the result, which must be at least this.
LEAST_LAST_WEIGHT = 1e-3


class CannotForecast(Exception):
    """A sampler cannot be rehearsed. The message says why, and what to change."""


@dataclass(frozen=True)
class Rehearsal:
    schedule: EvaluationSchedule
    response: np.ndarray | None  # as `Debt` takes it; None where no debt can be repaid
    adds_noise: bool
    hooks: list[int]  # at each evaluation, the post-cfg functions that it adds to read the uncond

    def response_bytes(self) -> bytes:
        """Returns a key for what was planned on this response."""
        return b"" if self.response is None else self.response.tobytes()


class _StandInGuider:
    """Answers in the guider's place. Samplers find the model's noise schedule through it."""

    def __init__(self, guider: CFGGuider, most: int, velocity: Callable[[int], torch.Tensor]):
        self._guider, self._most, self._velocity = guider, most, velocity
        self.sigmas: list[float] = []
        self.scales: list[float] = []
        self.latents: list[torch.Tensor] = []
        self.hooks: list[int] = []
        # Before ComfyUI loads a model, the guider has none, and a node's shift is not on it yet.
        patcher = guider.model_patcher
        self.inner_model: Any = copy.copy(patcher.model)
        vars(self.inner_model)["model_sampling"] = patcher.get_model_object("model_sampling")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._guider, name)

    def __call__(
        self, x: torch.Tensor, sigmas: torch.Tensor, model_options: Options, **_: object
    ) -> torch.Tensor:
        if len(self.sigmas) == self._most:
            raise CannotForecast(
                f"the sampler chooses its steps as it goes, or runs the model over {self._most} "
                "times. Use another sampler, or fewer steps"
            )
        sigma, one = sigmas.flatten()[0].cpu(), torch.ones(1, 1)
        scale = float(sigma + self.inner_model.model_sampling.noise_scaling(sigma, 0 * one, one))
        denoised, uncond = (x - sigma * self._velocity(len(self.sigmas)).to(x)) / scale
        self.sigmas.append(float(sigma))
        self.scales.append(scale)
        self.latents.append(x.flatten().cpu().clone())
        hooks = model_options.get("sampler_post_cfg_function", [])
        self.hooks.append(len(hooks))
        for hook in hooks:  # Some read `uncond` to tell whether there was a negative pass.
            hook({"denoised": denoised[None], "uncond_denoised": uncond[None], "uncond": []})
        return denoised[None]


def rehearse(
    sampler: KSAMPLER, guider: CFGGuider, sigmas: torch.Tensor, latent_shape: torch.Size
) -> Rehearsal:
    most = min(MOST_EVALUATIONS, MOST_EVALUATIONS_A_STEP * len(sigmas))
    # Samplers may count on the channels and the number of axes.
    side = max(4, math.ceil(math.sqrt(2 * most / latent_shape[1])))
    axes = [side * side] if len(latent_shape) == 3 else [*[1] * (len(latent_shape) - 4), side, side]
    zero = torch.zeros(1, latent_shape[1], *axes)

    def run(velocity: Callable[[int], torch.Tensor]) -> tuple[_StandInGuider, np.ndarray]:
        model = _StandInGuider(guider, most, lambda j: velocity(j).view(2, *zero.shape[1:]))
        result = _sample(sampler, model, sigmas, zero)
        return model, torch.stack([*model.latents, result.flatten().cpu()]).double().numpy()

    def random(j: int) -> torch.Tensor:
        return torch.randn(2, zero.numel(), generator=torch.Generator().manual_seed(j))

    def units(j: int) -> torch.Tensor:
        return (torch.arange(zero.numel()) == torch.tensor([[j], [most + j]])).float()

    still, drift = run(lambda _: torch.zeros(2, zero.numel()))
    (model, latents), (other, other_latents) = run(units), run(random)
    count = len(model.sigmas)
    if not still.sigmas == model.sigmas == other.sigmas:
        raise CannotForecast("the sampler chooses its own sigmas as it goes. Use another sampler")
    if not count or min(model.sigmas) <= 0:
        raise CannotForecast("the sampler does not ask the guider at sigmas above 0. Use another")
    adds_noise = _is_noise(drift)
    latents, other_latents = latents - drift, other_latents - drift
    response = np.tril([latents[:, :count], latents[:, most : most + count]], -1)
    velocities = torch.stack([random(j) for j in range(count)], 1).numpy()
    error = np.linalg.norm((response @ velocities).sum(0) - other_latents, axis=1)
    is_linear = (error <= TOLERANCE * np.linalg.norm(other_latents, axis=1) + 1e-6).all()
    visited, scales = np.array(model.sigmas), np.array(model.scales)
    last_weight = abs(response[0, -1, -1]) * scales[-1] / visited[-1]
    can_repay = is_linear and not adds_noise and last_weight >= LEAST_LAST_WEIGHT
    parts = 2 if any(model.hooks) else 1
    return Rehearsal(
        EvaluationSchedule(visited, scales, _restarts(visited, guider), latent_shape[1:].numel()),
        response[:parts] if can_repay else None,
        adds_noise,
        model.hooks,
    )


def _is_noise(drift: np.ndarray) -> bool:
    """Tells whether latents that no velocity has moved hold noise."""
    if not drift[0].any():
        return bool(drift.any())
    # A chained sampler brings its own start and history. Noise adds a direction at every step.
    rank = np.linalg.matrix_rank(np.nan_to_num(drift), TOLERANCE * np.linalg.norm(drift[0]))
    return bool(rank > min(len(drift) / 2, MOST_HISTORY))


def separate_copy(sampler: KSAMPLER) -> KSAMPLER:
    """Returns a copy whose run leaves no trace, since a sampler's options may keep state."""
    sampler = copy.copy(sampler)
    sampler.extra_options = {
        key: copy.copy(value) if isinstance(value, dict | list) else value
        for key, value in getattr(sampler, "extra_options", {}).items()
    }
    return sampler


def _sample(
    sampler: KSAMPLER, model: _StandInGuider, sigmas: torch.Tensor, zero: torch.Tensor
) -> torch.Tensor:
    sampler = separate_copy(sampler)
    sampler.extra_options.pop("noise_sampler", None)  # it has the real latent's shape, and state
    sigmas = sigmas.cpu().clone()
    arguments = {"model_options": {"transformer_options": {"sample_sigmas": sigmas}}, "seed": 0}
    try:
        with drawing_from(random_state(model.model_patcher.load_device)):
            return sampler.sample(
                model, sigmas, arguments, lambda *_: None, zero.clone(), zero, None, True
            )
    except CannotForecast:
        raise
    except Exception as error:  # another pack's sampler may fail in any way
        raise CannotForecast(
            f"the sampler cannot be tried without its model ({type(error).__name__}: {error}). "
            "Use another sampler, or Apply Cache-DiT"
        ) from error


def _restarts(sigmas: np.ndarray, guider: CFGGuider) -> tuple[int, ...]:
    """Returns the evaluations at which a prompt's or a ControlNet's range begins or ends."""
    ranges = [span for chain in control_ranges(guider) for span in chain]
    for cond in all_conds(guider):
        ranges.append((cond.get("timestep_start", np.inf), cond.get("timestep_end", -np.inf)))
    active = np.array([(sigmas <= float(start)) & (sigmas >= float(end)) for start, end in ranges])
    return tuple(int(index) + 1 for index in np.flatnonzero(np.diff(active, axis=1).any(axis=0)))
