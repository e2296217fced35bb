"""Train a demo model by flow matching: `python -m slipstream.harness.demo.train flux|wan`."""

import argparse
import random
import time
from pathlib import Path
from typing import Any

import torch

from ..host import find_host
from ..library import import_comfyui
from . import architectures, scenes
from .muon import Muon
from .standins import codec, words
from .swap import MODELS, SIZES

BATCH = {"flux": 24, "wan": 14}
PROMPT_DROPOUT = {"flux": 0.0, "wan": 0.15}  # teaches the empty prompt, which CFG needs


def _batch(family: str) -> tuple[torch.Tensor, torch.Tensor]:
    size, frames = SIZES[family]["width"], 1 if family == "flux" else 3
    prompts, pictures = zip(*(scenes.draw(size, frames) for _ in range(BATCH[family])), strict=True)
    latents = torch.stack([codec.encode(picture).movedim(0, 1) for picture in pictures])
    text = torch.stack([words.embed(prompt) for prompt in prompts])
    text *= torch.rand(len(text), 1, 1) >= PROMPT_DROPOUT[family]
    return latents.squeeze(2), text


def _loss(family: str, network: Any) -> torch.Tensor:
    clean, text = _batch(family)
    # Leans towards high noise, where the prompt decides the picture.
    even = (torch.arange(len(clean)) + torch.rand(len(clean))) / len(clean)
    sigma = 4 * even / (1 + 3 * even)
    noise = torch.randn_like(clean)
    noisy = torch.lerp(clean, noise, sigma.view(-1, *[1] * (clean.ndim - 1)))
    if family == "flux":
        # FLUX's blocks write in place, so autograd must keep copies.
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            guidance = torch.full_like(sigma, 3.5)
            velocity = network(noisy, sigma, text, y=text.sum(1), guidance=guidance)
    else:
        velocity = network(noisy, sigma * 1000, text)
    errors = (velocity - (noise - clean)).square().flatten(1).mean(1)
    return (errors * (2 * sigma).clamp(max=1)).mean()  # near 0 the target is mostly noise


def _optimisers(network: Any) -> list[torch.optim.Optimizer]:
    matrices: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    for name, parameter in network.named_parameters():
        is_hidden = "blocks" in name and "mod" not in name and parameter.ndim == 2
        (matrices if is_hidden else others).append(parameter)
    return [
        Muon(matrices, lr=4e-3),
        torch.optim.AdamW(others, lr=2e-3, betas=(0.9, 0.95), weight_decay=0.01),
    ]


def _ignore_fast_time_waves(layer: torch.nn.Linear) -> None:
    """Long training makes a model smooth in time. A short one needs these inputs held at zero."""
    slow = (torch.arange(256) % 128 >= 56).float()
    layer.weight.data *= slow
    layer.weight.register_hook(lambda gradient: gradient * slow)


def train(family: str, steps: int) -> Any:
    import comfy.model_management

    comfy.model_management.in_training = True
    random.seed(0)
    torch.manual_seed(0)
    network = architectures.flux() if family == "flux" else architectures.wan()
    _ignore_fast_time_waves(
        network.time_in.in_layer if family == "flux" else network.time_embedding[0]
    )
    optimisers = _optimisers(network)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(o, lambda i: min((i + 1) / 50, 1, 1.6 * (1 - i / steps)))
        for o in optimisers
    ]
    started, total = time.monotonic(), 0.0
    for step in range(1, steps + 1):
        loss = _loss(family, network)
        network.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            schedule.step()
        total += loss.item()
        if step % 50 == 0:
            elapsed = time.monotonic() - started
            print(f"step {step}/{steps}  loss {total / 50:.4f}  {elapsed:.0f} s", flush=True)
            total = 0.0
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=list(BATCH))
    parser.add_argument("--steps", type=int, default=2400)
    parser.add_argument("--comfyui", type=Path, help="a ComfyUI folder (default: the pinned copy)")
    arguments = parser.parse_args()
    import_comfyui(find_host(arguments.comfyui).root, cpu=True)
    network = train(arguments.family, arguments.steps)
    architectures.save(network, MODELS / f"demo_{arguments.family}.safetensors", torch.float16)


if __name__ == "__main__":
    main()
