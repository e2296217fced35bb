"""How close two outputs are."""

import math
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image, ImageSequence
from skimage.metrics import mean_squared_error, structural_similarity

PICTURE_SUFFIXES = (".png", ".webp", ".jpg", ".jpeg", ".gif")
VIDEO_SUFFIXES = (".mp4", ".webm", ".mkv", ".mov")


def read_frames(path: Path) -> np.ndarray:
    """(frames, height, width, 3) bytes."""
    if path.suffix.lower() in VIDEO_SUFFIXES:
        with av.open(str(path)) as video:
            return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
    with Image.open(path) as image:
        return np.stack([np.asarray(f.convert("RGB")) for f in ImageSequence.Iterator(image)])


def result_frames(result: dict[str, Any], folder: Path) -> np.ndarray:
    """Every picture of a run whose pictures have one size."""
    files = (folder / output["file"] for output in result["outputs"])
    return np.concatenate([read_frames(f) for f in files if f.suffix in PICTURE_SUFFIXES])


def psnr(reference: np.ndarray, other: np.ndarray) -> float:
    """In dB; infinite for equal pictures."""
    # Frame by frame: a whole video in double precision would take gigabytes.
    error = np.mean([mean_squared_error(*pair) for pair in zip(reference, other, strict=True)])
    return 10 * math.log10(255**2 / error) if error else math.inf


def ssim(reference: np.ndarray, other: np.ndarray) -> float:
    """The mean over frames."""
    pairs = zip(reference, other, strict=True)
    return float(np.mean([structural_similarity(*pair, channel_axis=-1) for pair in pairs]))
