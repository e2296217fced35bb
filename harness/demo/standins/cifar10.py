"""The network of the real pretrained weights that `harness/demo/pretrained.py` fetches."""

import numpy as np
import torch

from .pixel_models import ddpm_sigmas


class Cifar10(torch.nn.Module):
    def __init__(self, folder: str) -> None:
        super().__init__()
        from diffusers import UNet2DModel

        self.unet = UNet2DModel.from_pretrained(folder, low_cpu_mem_usage=False)
        self._log_sigmas = ddpm_sigmas().log().numpy()

    def forward(self, x: torch.Tensor, sigma: torch.Tensor, _: torch.Tensor | None) -> torch.Tensor:
        steps = np.interp(sigma.log().cpu(), self._log_sigmas, range(len(self._log_sigmas)))
        scaled = x / (1 + sigma**2).sqrt().view(-1, 1, 1, 1)
        return self.unet(scaled, torch.from_numpy(steps).to(x)).sample
