"""From a sampler's latent to pictures, and from two of those to the file that the page shows."""

import math
import uuid
from pathlib import Path
from typing import TypedDict

import comfy.utils
import folder_paths
import numpy as np
import torch
from comfy.latent_formats import LatentFormat
from comfy.model_management import InterruptProcessingException
from comfy.sd import VAE
from PIL import Image

from ...blocks.memory import is_out_of_memory
from ...devices import drawing_from, random_state
from ...reporting.graph import Graph
from ...sampling.job import SamplingJob

LARGEST_VIDEO_SIDE, MOST_FRAMES, FRAME_MS = 640, 121, 62
LEAST_TILE = 4  # It counts a latent's columns.
LINKED_TILE = 256  # It stands for a tile_size whose value another node gives.
VISIBLE = 0.02  # A latent that is off by this share of its spread must decode to other bytes.


class PairFile(TypedDict):
    """A file for `/view`, with the plain picture in its left half and the fast one in its right."""

    filename: str
    subfolder: str
    type: str
    width: int  # of one half
    height: int


class NoPicture(Exception):
    """What was decoded could not have shown an error. The message says why."""

    def __init__(self, cause: str, is_fault: bool = True) -> None:
        super().__init__(cause)
        self.is_fault = is_fault


def pictures_of(
    job: SamplingJob,
    latents: list[torch.Tensor],
    vae: VAE | None,
    frames: slice | None = None,
    tile_pixels: float = math.inf,
) -> list[np.ndarray]:
    """Returns each as bytes of (batch, frames, height, width, colours), as Save Image would.

    With no VAE they are ComfyUI's latent previews. The others are to be compared with the first.
    """
    if len(job.packed_shapes[0]) < 4 or getattr(vae, "output_channels", 3) == 2:
        raise NoPicture("this model makes no picture", is_fault=False)
    model = job.guider.model_patcher.model
    if vae is None:
        found = [_previewed(model.latent_format, picture_part(job, x, frames)) for x in latents]
    else:
        parts = [picture_part(job, model.process_latent_out(x.float()), frames) for x in latents]
        ratio = getattr(model.latent_format, "spacial_downscale_ratio", 8)
        side = min(tile_pixels, _users_tile_pixels()) / ratio
        found = _decoded(job, vae, parts, min(side, max(parts[0].shape[-2:])))
    if all((each[..., 3:] == 255).all() for each in found):  # Opaque alpha would add 1.25 dB.
        found = [each[..., :3] for each in found]
    if (found[0] == found[0][:, :1, :1, :1]).all():
        raise NoPicture("the decoded picture is all one colour")
    for latent, pixels in zip(latents[1:], found[1:], strict=True):
        is_off = (latent - latents[0]).square().mean() > VISIBLE**2 * latents[0].var()
        if is_off and len(job.packed_shapes) == 1 and np.array_equal(pixels, found[0]):
            raise NoPicture("the VAE gives one picture for different latents")
    return found


def _users_tile_pixels() -> float:
    """Returns the smallest tile that the workflow decodes in, since no more may fit in memory."""
    graph = Graph.running()
    nodes = [graph.node(key)["inputs"] for key in graph.prompt.all_node_ids()] if graph else []
    sizes = (inputs["tile_size"] for inputs in nodes if {"tile_size", "vae"} <= inputs.keys())
    return min((s if isinstance(s, int) else LINKED_TILE for s in sizes), default=math.inf)


def _decoded(
    job: SamplingJob, vae: VAE, parts: list[torch.Tensor], side: float
) -> list[np.ndarray]:
    """Decodes all in the same tiles, and with the same noise, which LTX's VAE may draw."""
    devices = job.guider.model_patcher.load_device, getattr(vae, "device", torch.device("cpu"))
    state = random_state(*devices)
    while True:
        try:
            return [drawing_from(state)(_in_tiles)(vae, part, side) for part in parts]
        except (NoPicture, InterruptProcessingException):  # The last is an Exception in 0.16.
            raise
        except Exception as error:
            if not is_out_of_memory(error) or side <= LEAST_TILE:
                raise NoPicture(f"the vae failed ({type(error).__name__}: {error})") from error
        side /= 2


def _in_tiles(vae: VAE, latent: torch.Tensor, side: float) -> np.ndarray:
    axis = -1 if latent.shape[-1] >= latent.shape[-2] else -2
    if latent.shape[axis] > max(side, LEAST_TILE):
        halves = [_in_tiles(vae, half, side) for half in latent.chunk(2, axis)]
        return np.concatenate(halves, axis - 1)
    pixels = vae.decode(latent)
    if pixels.ndim < 4 or pixels.shape[-1] not in (3, 4):
        raise NoPicture("the VAE gives no picture")
    if not pixels.isfinite().all():
        raise NoPicture("the VAE gives NaN or infinity, as it may in fp16")
    pixels = pixels if pixels.ndim == 5 else pixels[:, None]
    if latent.ndim == 5 and latent.shape[2] > 1 == pixels.shape[1]:
        raise NoPicture("the VAE decodes only a video's first frame")
    return (pixels.float() * 255).clamp_(0, 255).byte().cpu().numpy()


def _previewed(form: LatentFormat, latent: torch.Tensor) -> np.ndarray:
    from latent_preview import Latent2RGBPreviewer  # ComfyUI's

    if form.latent_rgb_factors is None:
        raise NoPicture("no vae is connected, and this model has no latent preview", False)
    previewer = Latent2RGBPreviewer(
        form.latent_rgb_factors, form.latent_rgb_factors_bias, form.latent_rgb_factors_reshape
    )
    videos = (latent if latent.ndim == 5 else latent[:, :, None]).float().cpu()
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
