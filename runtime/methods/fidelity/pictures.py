"""From a sampler's latent to pictures, and from two of those to the file that the page shows."""

import uuid
from pathlib import Path
from typing import TypedDict

import comfy.utils
import folder_paths
import numpy as np
import torch
from comfy.sd import VAE
from PIL import Image

from ...sampling.job import SamplingJob

LARGEST_VIDEO_SIDE, MOST_FRAMES, FRAME_MS = 640, 121, 62


class PairFile(TypedDict):
    """A file for `/view`, with the plain picture in its left half and the fast one in its right."""

    filename: str
    subfolder: str
    type: str
    width: int  # of one half
    height: int


def decoded(
    job: SamplingJob, latent: torch.Tensor, vae: VAE, frames: slice | None = None
) -> np.ndarray | None:
    """Returns (batch, frames, height, width, 3) bytes as Save Image would, or None for sound."""
    latent = job.guider.model_patcher.model.process_latent_out(latent.float())
    pixels = vae.decode(picture_part(job, latent, frames))
    if pixels.ndim < 4:
        return None
    pixels = pixels if pixels.ndim == 5 else pixels[:, None]
    return (pixels[..., :3].float().nan_to_num() * 255).clamp_(0, 255).byte().cpu().numpy()


def previewed(
    job: SamplingJob, latent: torch.Tensor, frames: slice | None = None
) -> np.ndarray | None:
    """Returns such bytes from ComfyUI's latent preview, or None for a model that has none."""
    from latent_preview import Latent2RGBPreviewer  # ComfyUI's

    form, latent = (
        job.guider.model_patcher.model.latent_format,
        picture_part(job, latent, frames).cpu(),
    )
    if form.latent_rgb_factors is None or latent.ndim < 4:
        return None
    previewer = Latent2RGBPreviewer(
        form.latent_rgb_factors, form.latent_rgb_factors_bias, form.latent_rgb_factors_reshape
    )
    videos = (latent if latent.ndim == 5 else latent[:, :, None]).float().nan_to_num()
    preview = previewer.decode_latent_to_preview
    return np.array([[preview(frame[None]) for frame in item.unbind(1)] for item in videos])


def picture_part(job: SamplingJob, latent: torch.Tensor, frames: slice | None) -> torch.Tensor:
    """Returns the picture's or the video's track, or only some of the video's latent frames."""
    track = comfy.utils.unpack_latents(latent, job.packed_shapes)[0]
    return track if frames is None else track[:, :, frames]


def save_pair(plain: np.ndarray, fast: np.ndarray) -> PairFile:
    """Writes both into one lossless file, so that two videos stay in step."""
    stride = -(-len(plain) // MOST_FRAMES)
    height, width = plain.shape[1:3]
    if len(plain) > 1 and (scale := LARGEST_VIDEO_SIDE / max(height, width)) < 1:
        height, width = round(height * scale), round(width * scale)

    def sized(frame: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(frame).resize((width, height)))

    frames = [
        Image.fromarray(np.hstack([sized(side) for side in pair]))
        for pair in zip(plain[::stride], fast[::stride], strict=True)
    ]
    path = Path(folder_paths.get_temp_directory(), f"slipstream_{uuid.uuid4().hex}")
    path.parent.mkdir(parents=True, exist_ok=True)
    if len(frames) == 1:
        frames[0].save(path := path.with_suffix(".png"), compress_level=1)
    else:
        animation = {"save_all": True, "append_images": frames[1:], "duration": FRAME_MS * stride}
        frames[0].save(
            path := path.with_suffix(".webp"), None, lossless=True, method=0, **animation
        )
    return PairFile(filename=path.name, subfolder="", type="temp", width=width, height=height)
