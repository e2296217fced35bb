"""How close two outputs are."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageSequence
from skimage.metrics import peak_signal_noise_ratio

PICTURE_SUFFIXES = (".png", ".webp", ".jpg", ".jpeg", ".gif")


def read_frames(path: Path) -> np.ndarray:
    """(frames, height, width, 3) bytes."""
    with Image.open(path) as image:
        return np.stack([np.asarray(f.convert("RGB")) for f in ImageSequence.Iterator(image)])


def result_frames(result: dict[str, Any], folder: Path) -> np.ndarray:
    """Every picture of a run whose pictures have one size."""
    files = (folder / output["file"] for output in result["outputs"])
    return np.concatenate([read_frames(f) for f in files if f.suffix in PICTURE_SUFFIXES])


def psnr(reference: np.ndarray, other: np.ndarray) -> float:
    """In dB; infinite for equal pictures."""
    with np.errstate(divide="ignore"):
        return float(peak_signal_noise_ratio(reference, other, data_range=255))
