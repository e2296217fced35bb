"""What Per-Image Encode Cache costs on a hit and on a miss, and whether it keeps to its limit."""

import logging
import statistics
import time
from typing import Any

import comfy.model_management
import psutil
import torch

from ...nodes.encode_cache import EncodeCache
from ...runtime.devices import name_of, wait_for
from ...runtime.reporting import journal
from ..console import Row, print_targets, say
from ..demo.standins.encoders import image_vae

MOST_FOR_A_HIT, MOST_FOR_A_MISS = 0.05, 0.03
IMAGES, LIMIT_MB, SMALL_SIDE = 1000, 4, 128


def _seconds(vae: Any, image: torch.Tensor) -> float:
    started = time.perf_counter()
    vae.encode(image)
    wait_for(vae.device)
    return time.perf_counter() - started


def _costs(rounds: int, side: int) -> list[Row]:
    """A miss is timed around the encoding inside it, since two encodings differ by more than 3%."""
    vae = image_vae()
    inside: list[float] = []

    class Timed(type(vae)):  # type: ignore[misc]
        def encode(self, image: torch.Tensor) -> Any:
            started = time.perf_counter()
            latent = super().encode(image)
            wait_for(self.device)
            inside.append(time.perf_counter() - started)
            return latent

    vae.__class__ = Timed
    cached = EncodeCache.execute(vae)[0]
    cached.encode(torch.rand(1, 64, 64, 3))  # loads and warms up
    misses, hits = [], []
    for _ in range(rounds):
        image = torch.rand(1, side, side, 3)
        misses.append(_seconds(cached, image) - inside[-1])
        hits.append(_seconds(cached, image.clone()))
    encoding = statistics.median(inside[1:])
    rows: list[Row] = [[f"Encoding {side} px", f"{encoding * 1000:.0f} ms", "", ""]]
    for name, times, most in (
        ("A hit", hits, MOST_FOR_A_HIT),
        ("A miss adds", misses, MOST_FOR_A_MISS),
    ):
        cost = statistics.median(times)
        measured = f"{cost * 1000:.1f} ms, {cost / encoding:.2%}"
        rows.append([name, measured, f"under {most:.0%}", cost < most * encoding])
    return rows


def _memory() -> list[Row]:
    vae = EncodeCache.execute(image_vae(32, 1), max_size_mb=LIMIT_MB)[0]
    stored, resident = [], []
    for _ in range(IMAGES):
        latent = vae.encode(torch.rand(1, SMALL_SIDE, SMALL_SIDE, 3))
        stored.append(journal.current_tallies()[-1]["stored_bytes"] / 1e6)
        resident.append(psutil.Process().memory_info().rss / 1e6)
    third = IMAGES // 3  # by when the store is full
    growth = min(resident[-third:]) - min(resident[third : 2 * third])
    kept = f"Most stored, of {IMAGES * latent.nbytes / 1e6:.0f} MB from {IMAGES} images"
    grown = "The process's growth once it is full"
    return [
        [kept, f"{max(stored):.2f} MB", f"at most {LIMIT_MB} MB", max(stored) <= LIMIT_MB],
        [grown, f"{growth:+.1f} MB", f"under {LIMIT_MB} MB", growth < LIMIT_MB],
    ]


@torch.inference_mode()
def run_benchmark(rounds: int, pixels: int | None) -> bool:
    """Prints a table, and returns whether every target was met."""
    logging.getLogger("slipstream").setLevel(logging.ERROR)
    say(f"Encoding {IMAGES} images")
    memory = _memory()
    say("Timing hits and misses")
    rows = _costs(rounds, pixels or 1024) + memory
    device = name_of(comfy.model_management.get_torch_device())
    caption = f"A VAE of FLUX's size with random weights, median of {rounds} rounds, on {device}."
    return print_targets(["What", "Measured", "Target", "Met"], rows, caption)
