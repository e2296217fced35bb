"""Loading a network and sampling from it with ComfyUI's own code, in this process."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import comfy.sample
import comfy.sd
import folder_paths
import torch

from ...runtime.methods.stores.folder import FOLDER
from . import architectures
from .standins.words import TEXT_WIDTH


def loaded(network: Any) -> Any:
    """Turns a network into a MODEL, by saving it and loading it as UNETLoader does."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        path = Path(scratch, "random.safetensors")
        architectures.save(network, path)
        return comfy.sd.load_diffusion_model(str(path))


@contextmanager
def temporary_folders() -> Iterator[Path]:
    """Sends profiles and reports to a temporary folder, and not to the user's, within the block."""
    before = folder_paths.get_output_directory(), folder_paths.get_temp_directory()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder_paths.add_model_folder_path(FOLDER, scratch, is_default=True)
        folder_paths.set_output_directory(scratch)
        folder_paths.set_temp_directory(scratch)
        try:
            yield Path(scratch)
        finally:
            folder_paths.folder_names_and_paths[FOLDER][0].remove(scratch)
            folder_paths.set_output_directory(before[0])
            folder_paths.set_temp_directory(before[1])


def random_text(seed: int, tokens: int = 8, **extras: Any) -> list[Any]:
    text = torch.randn(1, tokens, TEXT_WIDTH, generator=torch.Generator().manual_seed(seed))
    return [[text, {"pooled_output": text.mean(1), **extras}]]


@torch.inference_mode()
def sample(
    model: Any,
    latent: torch.Tensor,
    steps: int,
    positive: list[Any] | None = None,
    negative: list[Any] | None = None,
    seed: int = 0,
    cfg: float = 1.0,
    sampler: str = "euler",
    scheduler: str = "simple",
    callback: Callable[..., None] | None = None,
    **options: Any,
) -> torch.Tensor:
    noise = comfy.sample.prepare_noise(latent, seed)
    if options.get("disable_noise"):
        noise = torch.zeros_like(noise)
    conditioning = (positive or random_text(1), negative or random_text(2))
    return comfy.sample.sample(
        *(model, noise, steps, cfg, sampler, scheduler, *conditioning, latent),
        callback=callback,
        disable_pbar=True,
        seed=seed,
        **options,
    )
