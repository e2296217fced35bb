"""What people change between queues, as jobs that the trial tables and the mixed day share."""

from dataclasses import dataclass
from typing import Any

import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher

from ...demo.sampling import sample
from .subjects import Subject

LORA_RANK, LORA_SHARE = 4, 0.1  # At strength 1 it changes a matrix by this share of its spread.


@dataclass(frozen=True)
class Work:
    steps: int = 28
    sampler: str = "euler"
    scheduler: str = "simple"
    scale: float = 1.0  # The latent's side is this many times the usual one.
    cfg_scale: float = 1.0
    lora: float = 0.0
    denoise: float = 1.0
    is_masked: bool = False
    last_step: int | None = None

    def sample(self, subject: Subject, model: ModelPatcher, seed: int) -> torch.Tensor:
        """Samples the picture of this seed, whose prompt the seed chooses too."""
        side = 2 * round(self.scale * subject.latent.shape[-1] / 2)
        one = subject.at_side(side).with_prompt(seed)
        texts, latent = (one.conditioning(), one.conditioning(negative=True)), one.latent
        options: dict[str, Any] = {"denoise": self.denoise, "last_step": self.last_step}
        if self.denoise < 1 or self.is_masked:
            latent = sample(subject.model, latent, 8, *texts, seed + 10**6, one.cfg)
        if self.is_masked:
            options["noise_mask"] = torch.zeros(1, 1, side, side)
            options["noise_mask"][..., : side // 2, : side // 2] = 1
        options |= {"sampler": self.sampler, "scheduler": self.scheduler, "seed": seed}
        options["cfg"] = one.cfg * self.cfg_scale
        return sample(with_lora(model, self.lora), latent, self.steps, *texts, **options)


def with_lora(model: ModelPatcher, strength: float) -> ModelPatcher:
    """Puts a random LoRA on every linear layer. The mixtures have none, and stay as they are."""
    generator, weights = torch.Generator().manual_seed(0), dict[str, torch.Tensor]()
    for name, layer in model.model.named_modules() if strength else ():
        if isinstance(layer, torch.nn.Linear):
            spread = LORA_SHARE / (LORA_RANK * layer.in_features) ** 0.5
            up = torch.randn(layer.out_features, LORA_RANK, generator=generator)
            down = torch.randn(LORA_RANK, layer.in_features, generator=generator)
            weights |= {f"{name}.lora_up.weight": spread * up, f"{name}.lora_down.weight": down}
    return comfy.sd.load_lora_for_models(model, None, weights, strength, 0)[0] if weights else model
