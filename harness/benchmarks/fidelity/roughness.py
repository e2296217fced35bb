"""Makes a smooth fp32 model rough, as real ones are in bf16 or fp8 with quantised attention."""

import zlib
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP

ROUGHNESSES = ("0", "bf16", "0.01", "0.03", "0.1")


def roughened(model: ModelPatcher, roughness: str) -> ModelPatcher:
    """A number adds that share of each velocity's spread as noise.

    The noise is seeded by the input. So a run repeats, and the least change draws it anew.
    """
    sampling: Any = model.get_model_object("model_sampling")

    def noisy(
        executor: WrapperExecutor,
        x: torch.Tensor,
        sigma: torch.Tensor,
        *args: object,
        **kwargs: object,
    ) -> torch.Tensor:
        values, level, one = x.cpu(), sigma[0].cpu(), torch.ones(1, 1)
        scale = float(level + sampling.noise_scaling(level, 0 * one, one))
        generator = torch.Generator().manual_seed(zlib.crc32(values.numpy().tobytes()))
        noise = torch.randn(x.shape, generator=generator).to(x)
        denoised = executor(x, sigma, *args, **kwargs)
        return denoised + float(roughness) * (values.to(x) / scale - denoised).std() * noise

    def rounded(
        executor: WrapperExecutor, x: torch.Tensor, *args: object, **kwargs: object
    ) -> torch.Tensor:
        return executor(x.bfloat16().float(), *args, **kwargs).bfloat16().float()

    model = model.clone()
    if roughness == "bf16" and hasattr(model.model.diffusion_model, "predictor"):
        # These are not ComfyUI's own layers, so only their input and output can be rounded.
        model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "roughness", rounded)
    elif roughness == "bf16":
        model.set_model_compute_dtype(torch.bfloat16)
    elif float(roughness):
        model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "roughness", noisy)
    return model
