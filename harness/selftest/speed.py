"""Times plain sampling against Auto Cache, with and without a profile."""

import time
from collections.abc import Callable

import comfy.model_management
import comfy.sd
import psutil
import torch
from comfy.model_patcher import ModelPatcher

from ...nodes.auto_cache import ApplyAutoCache
from ...nodes.learn_profile import LearnProfile
from ...runtime.devices import wait_for
from ...runtime.reporting import journal
from ..demo import architectures
from ..demo.pretrained import pretrained_folder
from ..demo.sampling import sample
from ..demo.standins.cifar10 import Cifar10
from ..demo.standins.pixel_models import pixel_model
from ..errors import HarnessError
from .page import Skipped, require

STEPS, SPEEDUP, LEARNING_QUEUES = 28, 3, 2
FULL_SIZE_BYTES = 32e9  # FLUX's 24 GB in bf16 and room to sample, in VRAM and again in RAM.


def on_real_weights() -> str:
    try:
        folder = pretrained_folder()
    except HarnessError as error:
        raise Skipped(str(error)) from error
    model = pixel_model(Cifar10(str(folder)), "flow")
    return compared(model, torch.zeros(1, 3, 32, 32), [[torch.zeros(1, 1, 1), {}]], _psnr)


def _psnr(plain: torch.Tensor, fast: torch.Tensor) -> float:
    """These latents are pictures from -1 to 1."""
    return float(10 * (4 / (fast.clamp(-1, 1) - plain.clamp(-1, 1)).square().mean()).log10())


def on_full_size_flux() -> str:
    device = comfy.model_management.get_torch_device()
    if device.type == "cpu":
        raise Skipped("it needs a GPU")
    vram, ram = comfy.model_management.get_total_memory(device), psutil.virtual_memory().available
    if min(vram, ram) < FULL_SIZE_BYTES:
        raise Skipped(f"it needs {FULL_SIZE_BYTES / 1e9:.0f} GB of VRAM, and as much free RAM")
    return on_random_flux(architectures.full_size_flux, side=128, tokens=512)


def on_random_flux(build: Callable[[], torch.nn.Module], side: int, tokens: int) -> str:
    network = architectures.in_bf16(build, comfy.model_management.get_torch_device())
    width, pooled_width = network.params.context_in_dim, network.params.vec_in_dim
    model = comfy.sd.load_diffusion_model_state_dict(network.state_dict())
    del network
    text = torch.randn(1, tokens, width)
    prompt = [[text, {"pooled_output": text[:, 0, :pooled_width]}]]
    return compared(model, torch.zeros(1, 16, side, side), prompt, None)


def compared(
    model: ModelPatcher,
    latent: torch.Tensor,
    prompt: list[list[object]],
    psnr: Callable[[torch.Tensor, torch.Tensor], float] | None,
) -> str:
    def timed(
        patched: ModelPatcher, seed: int = 0, steps: int = STEPS
    ) -> tuple[torch.Tensor, float]:
        started = time.perf_counter()
        result = sample(patched, latent, steps, prompt, prompt, seed)
        wait_for(model.load_device)
        require(bool(result.isfinite().all()), "the latent holds NaN or infinity")
        return result, time.perf_counter() - started

    for queue in range(LEARNING_QUEUES):  # This warms up, too.
        timed(LearnProfile.execute(model, "speed")[0], seed=1 + queue)
    plain, plain_seconds = timed(model)
    sentences = [f"{STEPS} plain euler steps took {plain_seconds:.2f} s."]
    for title, profile in (("Auto Cache", ""), ("With a profile", "speed")):
        fast_model = ApplyAutoCache.execute(model, SPEEDUP, profile)[0]
        timed(fast_model, seed=9)  # A profile's plan is made once, on its first use.
        (fast, seconds), run = timed(fast_model), journal.current_runs()[-1]
        real, speedup = run["calls"] - run["calls_reused"], plain_seconds / seconds
        require(real < STEPS, f"{title} skipped nothing")
        share = speedup * real / STEPS
        sentences.append(f"{title}: {real} calls, {speedup:.2f}x, {share:.0%} of the work ratio")
        if psnr:
            ours, fewer = psnr(plain, fast), psnr(plain, timed(model, steps=real)[0])
            require(ours > fewer, f"{title} kept {ours:.1f} dB, and fewer steps {fewer:.1f}")
            sentences[-1] += f", {ours:.1f} dB where fewer steps keep {fewer:.1f}"
        sentences[-1] += "."
    return " ".join(sentences)
