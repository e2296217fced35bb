"""A network that predicts the noise in RGB pixels, as a ComfyUI MODEL of either kind."""

from collections.abc import Callable
from typing import Any

import comfy.latent_formats
import comfy.model_base
import comfy.model_management
import comfy.model_patcher
import comfy.model_sampling
import comfy.supported_models_base
import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers

BETAS = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)  # DDPM's
# A flow model's t = 1 is infinite noise, which DDPM's schedule never reaches.
FIRST_T, SHIFT = 0.98, 2.0

# From pixels plus sigma times noise, each picture's sigma, and the prompt, to that noise.
NoisePredictor = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


def ddpm_sigmas() -> torch.Tensor:
    signal = torch.cumprod(1 - BETAS, 0)
    return ((1 - signal) / signal).sqrt().float()


class Pixels(comfy.latent_formats.LatentFormat):
    latent_channels = 3
    spacial_downscale_ratio = 1


class _Config(comfy.supported_models_base.BASE):
    latent_format = Pixels
    memory_usage_factor = 4.0


class _FlowSampling(comfy.model_sampling.ModelSamplingDiscreteFlow, comfy.model_sampling.CONST):
    first_t = FIRST_T

    def sigma(self, timestep: torch.Tensor) -> torch.Tensor:
        return self.first_t * super().sigma(timestep)

    def percent_to_sigma(self, percent: float) -> float:
        return float(self.first_t * super().percent_to_sigma(percent)) if percent > 0 else 1.0


class _Network(torch.nn.Module):
    dtype = torch.float32

    def __init__(self, predictor: NoisePredictor, kind: str, first_t: float) -> None:
        super().__init__()
        self.predictor, self.kind, self._first_t = predictor, kind, first_t
        self.register_buffer("sigmas", ddpm_sigmas())

    def forward(self, x: torch.Tensor, timestep: torch.Tensor, **keywords: Any) -> torch.Tensor:
        """Runs the network through the DIFFUSION_MODEL wrappers, which core's EasyCache uses."""
        options = keywords["transformer_options"]
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options)
        executor = WrapperExecutor.new_class_executor(self._forward, self, wrappers)
        return executor.execute(x, timestep, keywords.get("context"), options)

    def _forward(
        self, x: torch.Tensor, timestep: torch.Tensor, context: torch.Tensor | None, _: object
    ) -> torch.Tensor:
        shape = (-1, *[1] * (x.ndim - 1))
        if self.kind == "eps":
            sigma = self.get_buffer("sigmas")[timestep.long()]
            return self.predictor(x * (1 + sigma**2).sqrt().view(shape), sigma, context)
        t = (timestep / 1000).clamp(max=self._first_t).view(shape)
        noise = self.predictor(x / (1 - t), (t / (1 - t)).flatten(), context)
        return (noise - x) / (1 - t)


class EpsModel(comfy.model_base.BaseModel):
    """A model that predicts noise as Stable Diffusion does, with whole timesteps."""

    def __init__(self, config: _Config) -> None:
        super().__init__(config, comfy.model_base.ModelType.EPS)
        self.model_sampling.set_sigmas(ddpm_sigmas())


class FlowModel(comfy.model_base.BaseModel):
    """A model that predicts the velocity as FLUX does, with sigmas under 1."""

    def __init__(self, config: _Config, first_t: float, shift: float) -> None:
        super().__init__(config, comfy.model_base.ModelType.FLOW)
        self.model_sampling = _FlowSampling()
        self.model_sampling.first_t = first_t
        self.model_sampling.set_parameters(shift=shift)


def pixel_model(
    predictor: NoisePredictor, kind: str, first_t: float = FIRST_T, shift: float = SHIFT
) -> comfy.model_patcher.ModelPatcher:
    """`kind` is "flow" or "eps"."""
    config = _Config({"disable_unet_model_creation": True})
    model = FlowModel(config, first_t, shift) if kind == "flow" else EpsModel(config)
    model.diffusion_model = _Network(predictor, kind, first_t).requires_grad_(False)
    devices = comfy.model_management
    return comfy.model_patcher.ModelPatcher(
        model, devices.get_torch_device(), devices.unet_offload_device()
    )
