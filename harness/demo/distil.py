"""Distils the demo FLUX to 8 steps, as Salimans and Ho do (arXiv:2202.00512) but in one round.

One euler step of the student learns to land where four of the teacher's do.
"""

import random
from pathlib import Path

import torch
from safetensors.torch import load_file

from ..console import say
from ..host import cache_folder
from . import architectures
from .muon import Muon
from .standins import words
from .swap import MODELS

STEPS, TEACHER_STEPS_EACH = 8, 4
BATCH, BATCHES_OF_PATHS, UPDATES = 24, 32, 480
LATENT = (16, 12, 12)


def _velocity(
    network: torch.nn.Module, x: torch.Tensor, sigma: torch.Tensor, text: torch.Tensor
) -> torch.Tensor:
    return network(x, sigma, text, y=text.sum(1), guidance=torch.full_like(sigma, 3.5))


@torch.no_grad()
def _examples(teacher: torch.nn.Module, sigmas: torch.Tensor) -> list[torch.Tensor]:
    """Returns latents, sigmas, prompts, and the velocities that lead to the next coarse step."""
    rows = []
    for _ in range(BATCHES_OF_PATHS):
        prompts = (" ".join(map(random.choice, words.KINDS[:3])) for _ in range(BATCH))
        text, x = torch.stack([words.embed(p) for p in prompts]), torch.randn(BATCH, *LATENT)
        for fine in sigmas.unfold(0, TEACHER_STEPS_EACH + 1, TEACHER_STEPS_EACH):
            start = x
            for sigma, following in fine.unfold(0, 2, 1):
                x = x + (following - sigma) * _velocity(teacher, x, sigma.expand(BATCH), text)
            rows.append((start, fine[0].expand(BATCH), text, (x - start) / (fine[-1] - fine[0])))
    return [torch.cat(column) for column in zip(*rows, strict=True)]


def _distil() -> torch.nn.Module:
    from comfy.model_sampling import flux_time_shift

    random.seed(0)
    torch.manual_seed(0)
    network = architectures.flux()
    network.load_state_dict(load_file(MODELS / "demo_flux.safetensors"))
    times = torch.linspace(1, 0, STEPS * TEACHER_STEPS_EACH + 1)
    examples = _examples(network, flux_time_shift(1.15, 1.0, times))  # as ComfyUI shifts FLUX's
    matrices = [p for name, p in network.named_parameters() if "blocks" in name and p.ndim == 2]
    others = [p for p in network.parameters() if all(p is not matrix for matrix in matrices)]
    optimisers = [Muon(matrices, lr=3e-4), torch.optim.AdamW(others, lr=2e-4, weight_decay=0)]
    schedules = [torch.optim.lr_scheduler.LinearLR(o, 1, 0, UPDATES) for o in optimisers]
    for update in range(UPDATES):
        chosen = torch.randint(len(examples[0]), (BATCH,))
        x, sigma, text, wanted = (column[chosen] for column in examples)
        # FLUX's blocks write in place, so autograd must keep copies.
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            loss = (_velocity(network, x, sigma, text) - wanted).square().mean()
        network.zero_grad()
        loss.backward()
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            schedule.step()
        if update % 40 == 0:
            say(f"Update {update} of {UPDATES}, loss {loss.item():.4f}")
    return network


def distilled_flux() -> Path:
    """Returns the distilled model's cached file. The first call takes ten minutes to make it."""
    import comfy.model_management

    path = cache_folder() / f"demo_flux_{STEPS}_steps.safetensors"
    if not path.is_file():
        say(f"Distilling the demo FLUX into {path}")
        comfy.model_management.in_training = True
        try:
            with torch.enable_grad():
                network = _distil()
        finally:
            comfy.model_management.in_training = False
        path.parent.mkdir(parents=True, exist_ok=True)
        architectures.save(network, partial := path.with_suffix(".partial"), torch.float16)
        partial.replace(path)
    return path
