"""Learns what a sampler will do by running it once on a latent of a few numbers, with no model.

Core's samplers are linear in the model's velocities. So if the j-th is the j-th unit vector, the
latent at any evaluation lists how much of each earlier one it holds.
"""

from typing import Any

import numpy as np
import torch

from ...cache_backends.pacing import Course
from .schedule import Schedule

MOST_EVALUATIONS_A_STEP = 3
MOST_STEPS = 1000  # the response is quadratic in them
UNIT = 1e6  # drowns the noise that a sampler adds


class CannotForecast(Exception):
    """Says why, and what to change."""


class _Rehearsal:
    """Stands where the sampler expects its model."""

    def __init__(self, guider: Any) -> None:
        self.inner_model = guider  # samplers find the model's noise schedule through this
        self.rows: list[tuple[float, float]] = []  # sigma, and the share of noise at it
        self.latents: list[torch.Tensor] = []

    def __call__(self, x: torch.Tensor, sigma: torch.Tensor, **_: Any) -> torch.Tensor:
        noise, one = float(sigma.flatten()[0]), torch.ones(1, 1)
        sampling = self.inner_model.inner_model.model_sampling
        signal = float(sampling.noise_scaling(sigma.flatten()[0], 0 * one, one))
        answer = torch.zeros_like(x)
        answer[..., len(self.rows)] = UNIT
        self.rows.append((noise, noise / (noise + signal)))
        self.latents.append(x.clone())
        return x - noise * answer


def rehearse(schedule: Schedule, sampler: Any, guider: Any) -> Course:
    _check(schedule)
    model = _Rehearsal(guider)
    start = torch.zeros(1, 1, 1, MOST_EVALUATIONS_A_STEP * schedule.steps + 1)
    # A noise source given to the sampler has the real latent's shape, and a state to keep.
    options = {key: value for key, value in sampler.extra_options.items() if key != "noise_sampler"}
    options.update(extra_args={"seed": 0, "model_options": {}}, callback=None, disable=True)
    try:
        with torch.random.fork_rng(devices=[]):
            result = sampler.sampler_function(
                model, start, torch.tensor(schedule.sigmas), **options
            )
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise CannotForecast(
            f"{schedule.sampler} cannot run without its model ({error}). Use another sampler"
        ) from error
    sigmas, shares = np.array(model.rows).reshape(-1, 2).T
    latents = torch.stack([*model.latents, result]).flatten(1)[:, : len(sigmas)]
    response = np.tril(latents.double().numpy() / UNIT, -1)
    if not (
        len(sigmas)
        and sigmas.all()
        and np.isfinite(response).all()
        and abs(response[-1, -1]) > 1e-5
    ):
        raise CannotForecast(
            "the sampler ignores its last evaluation. Use another scheduler or sampler"
        )
    return Course(sigmas, shares, response, _restarts(sigmas, guider.conds))


def _check(schedule: Schedule) -> None:
    name = schedule.sampler
    if not schedule.is_core:
        raise CannotForecast(
            f"{name} is not one of ComfyUI's own samplers. Use one of those, or Apply Cache-DiT"
        )
    if name == "dpm_adaptive":
        raise CannotForecast(
            "dpm_adaptive chooses its own number of evaluations. Use another sampler"
        )
    if "cfg_pp" in name or "cfgpp" in name:
        raise CannotForecast(f"{name} needs a fresh uncond at every step. Use its plain variant")
    if schedule.steps > MOST_STEPS:
        raise CannotForecast(f"there are over {MOST_STEPS} steps. Use fewer")


def _restarts(sigmas: np.ndarray, conds: dict[str, list[dict[str, Any]]]) -> tuple[int, ...]:
    """Where a prompt's or a ControlNet's range begins or ends."""
    ranges = []
    for cond in (cond for group in conds.values() for cond in group or ()):
        ranges.append((cond.get("timestep_start", np.inf), cond.get("timestep_end", -np.inf)))
        control = cond.get("control")
        while control is not None:
            ranges.append(control.timestep_range or (np.inf, -np.inf))
            control = control.previous_controlnet
    active = np.array([(sigmas <= float(start)) & (sigmas >= float(end)) for start, end in ranges])
    return tuple(int(index) + 1 for index in np.flatnonzero(np.diff(active, axis=1).any(axis=0)))
