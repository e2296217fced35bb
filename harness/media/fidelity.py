"""How close two outputs are. Files are read a frame at a time, since videos can take gigabytes."""

import math
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image, ImageSequence
from skimage.metrics import mean_squared_error, structural_similarity

PICTURE_SUFFIXES = (".png", ".webp", ".jpg", ".jpeg", ".gif")
VIDEO_SUFFIXES = (".mp4", ".webm", ".mkv", ".mov")
AUDIO_SUFFIXES = (".flac", ".mp3", ".opus", ".wav", ".ogg")


class SizesDiffer(Exception):
    pass


def frames_of(path: Path) -> Iterator[np.ndarray]:
    """Yields the frames of a picture or video, each as (height, width, 3) bytes."""
    if path.suffix.lower() in VIDEO_SUFFIXES:
        with av.open(str(path)) as video:
            yield from (frame.to_ndarray(format="rgb24") for frame in video.decode(video=0))
    else:
        with Image.open(path) as image:
            yield from (np.asarray(f.convert("RGB")) for f in ImageSequence.Iterator(image))


def has_sound(path: Path) -> bool:
    if path.suffix.lower() not in VIDEO_SUFFIXES + AUDIO_SUFFIXES:
        return False
    with av.open(str(path)) as media:
        return bool(media.streams.audio)


def _sound_of(path: Path) -> Iterator[np.ndarray]:
    """Yields a file's sound in pieces of one length, each (channels, samples)."""
    resampler = av.AudioResampler("dblp", frame_size=4096)
    with av.open(str(path)) as media:
        for frame in media.decode(audio=0):
            yield from (piece.to_ndarray() for piece in resampler.resample(frame))
    yield from (piece.to_ndarray() for piece in resampler.resample(None))


def result_frames(result: dict[str, Any], folder: Path) -> np.ndarray:
    """Stacks all the pictures that a run saved, which must have one size."""
    files = (folder / output["file"] for output in result["outputs"])
    return np.stack(
        [frame for f in files if f.suffix in PICTURE_SUFFIXES for frame in frames_of(f)]
    )


def _alike(first: Iterable[np.ndarray], second: Iterable[np.ndarray]) -> Iterator[tuple[Any, Any]]:
    for one, other in zip_longest(first, second):
        if one is None or other is None or one.shape != other.shape:
            raise SizesDiffer
        yield one, other


def _decibels(peak: float, mean_square: float) -> float:
    if not mean_square:
        return math.inf
    return 10 * math.log10(peak**2 / mean_square) if peak else -math.inf


def psnr(reference: np.ndarray, other: np.ndarray) -> float:
    """Returns the PSNR of two stacks of frames in dB, which is infinite if they are equal."""
    return _decibels(255, np.mean([mean_squared_error(*pair) for pair in _alike(reference, other)]))


def picture_fidelity(reference: Path, other: Path) -> tuple[float, float]:
    """Returns two files' PSNR, and their mean SSIM over the frames."""
    figures = [
        (mean_squared_error(*pair), structural_similarity(*pair, channel_axis=-1))
        for pair in _alike(frames_of(reference), frames_of(other))
    ]
    mean_square, ssim = np.mean(figures, axis=0).tolist()
    return _decibels(255, mean_square), ssim


def sound_fidelity(reference: Path, other: Path) -> float:
    """Returns the waveform's PSNR against the reference's own peak, whatever its volume."""
    peak = squares = count = 0.0
    for one, another in _alike(_sound_of(reference), _sound_of(other)):
        peak = max(peak, float(np.abs(one).max()))
        squares, count = squares + float(np.square(one - another).sum()), count + one.size
    return _decibels(peak, squares / max(count, 1))


def size_of(path: Path) -> str:
    sizes = [frame.shape for frame in frames_of(path)]
    return f"{sizes[0][1]}x{sizes[0][0]}, {len(sizes)} frames" if sizes else "no frames"
