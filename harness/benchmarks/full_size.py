"""The caches on FLUX and Wan at their real sizes, with random weights, through a ComfyUI server.

Only a server turns on ComfyUI's dynamic VRAM, so this is the path that users' pictures take.
"""

import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_management
import torch

from ...runtime.devices import name_of
from ..api.client import Client, Prompt
from ..api.stages import stage_times
from ..console import markdown_table, say
from ..demo import architectures
from ..demo.swap import DEMO_SERVER
from ..errors import HarnessError
from ..host import Host
from ..runner import DEFAULT_TIMEOUT
from ..server import running_server

TEXT = {"tokens": 512, "width": 4096, "pooled_width": 768}
FILE = "random.safetensors"


@dataclass(frozen=True)
class Subject:
    description: str
    build: Callable[[], torch.nn.Module]
    latent: dict[str, Any]
    steps: int
    cfg: float


def _wan(width: int, depth: int, ffn_dim: int) -> Callable[[], torch.nn.Module]:
    return partial(architectures.wan, width, depth, ffn_dim=ffn_dim, text_dim=TEXT["width"])


def _video(frames: int) -> dict[str, Any]:
    size = {"width": 832, "height": 480, "length": frames, "batch_size": 1}
    return {"class_type": "EmptyHunyuanLatentVideo", "inputs": size}


SUBJECTS = {
    "flux": Subject(
        "FLUX.1-dev's size, 1024 x 1024",
        architectures.full_size_flux,
        {
            "class_type": "EmptySD3LatentImage",
            "inputs": {"width": 1024, "height": 1024, "batch_size": 1},
        },
        steps=28,
        cfg=1.0,
    ),
    "wan-1.3b": Subject(
        "Wan 1.3B's size, 832 x 480, 33 frames", _wan(1536, 30, 8960), _video(33), 20, 5.0
    ),
    "wan-14b": Subject(
        "Wan 14B's size, 832 x 480, 17 frames", _wan(5120, 40, 13824), _video(17), 20, 1.0
    ),
}


def _teacache(threshold: float) -> tuple[str, dict[str, Any]]:
    window = {"start_percent": 0.0, "end_percent": 1.0, "cache_device": "auto"}
    # A published polynomial would be out of its range on random weights.
    settings = {"model_type": "self-calibrating", "rel_l1_thresh": threshold, **window}
    return "SlipstreamTeaCache", settings


def _cache_dit(rdt: float, **changes: Any) -> tuple[str, dict[str, Any]]:
    limits = {"Fn": 1, "Bn": 0, "warmup": 2, "max_continuous_cached_steps": 3}
    return "SlipstreamCacheDiT", {**limits, "rdt": rdt, "calibrator": "none", **changes}


# Random weights have no natural threshold, so the limit on skips in a row sets the pattern.
VARIANTS: dict[str, tuple[str, dict[str, Any]] | None] = {
    "plain": None,
    "timing": ("SlipstreamStepTiming", {}),
    "TeaCache, never hits": _teacache(1e-9),
    "Cache-DiT, never hits": _cache_dit(1e-9),
    "Auto Cache, 3": ("SlipstreamAutoCache", {"speedup": 3.0}),
    "TeaCache": _teacache(10),
    "Cache-DiT": _cache_dit(1),
    "Cache-DiT, TaylorSeer": _cache_dit(1, calibrator="taylorseer"),
    "Cache-DiT, kept on the CPU": _cache_dit(1, cache_device="cpu"),
}


def prompt_for(subject: Subject, variant: str, seed: int, steps: int) -> Prompt:
    loader = {"unet_name": FILE, "weight_dtype": "default"}
    prompt: Prompt = {"loader": {"class_type": "UNETLoader", "inputs": loader}}
    if patch := VARIANTS[variant]:
        prompt["patch"] = {"class_type": patch[0], "inputs": {"model": ["loader", 0], **patch[1]}}
    sampler = {
        **{"model": ["patch" if patch else "loader", 0], "latent_image": ["latent", 0]},
        **{"positive": ["positive", 0], "negative": ["negative", 0], "denoise": 1.0},
        **{"seed": seed, "steps": steps, "cfg": subject.cfg},
        **{"sampler_name": "euler", "scheduler": "simple"},
    }
    saved = {"samples": ["sampler", 0], "filename_prefix": "latent"}
    return prompt | {
        "positive": {"class_type": "DemoRandomText", "inputs": {**TEXT, "seed": 1}},
        "negative": {"class_type": "DemoRandomText", "inputs": {**TEXT, "seed": 2}},
        "latent": subject.latent,
        "sampler": {"class_type": "KSampler", "inputs": sampler},
        "save": {"class_type": "SaveLatent", "inputs": saved},
    }


def measure(
    client: Client, subject: Subject, variant: str, rounds: int
) -> tuple[float, dict[str, Any] | None]:
    """Returns the sampler node's median seconds, as the client sees them, and its last report."""
    client.execute(prompt_for(subject, variant, rounds, 3), DEFAULT_TIMEOUT)  # loads and warms up
    seconds = []
    for seed in range(rounds):
        prompt = prompt_for(subject, variant, seed, subject.steps)
        events = client.execute(prompt, DEFAULT_TIMEOUT).events
        seconds.append(stage_times(events, prompt, client.object_info)["denoising"] / 1000)
    reports = (event.data["run"] for event in events if event.kind == "slipstream.run")
    return statistics.median(seconds), next(reports, None)


def _row(
    variant: str, seconds: float, plain_seconds: float, run: dict[str, Any] | None
) -> list[str]:
    if run is None:
        return [variant, f"{seconds:.2f} s", "", "", ""]
    speedup, ratio = plain_seconds / seconds, run["blocks_total"] / run["blocks_run"]
    measured = f"{speedup:.2f}x, {speedup / ratio:.1%} of {ratio:.2f}x"
    return [
        variant,
        f"{seconds:.2f} s",
        f"{run['blocks_run']} of {run['blocks_total']}",
        measured if ratio > 1 else f"costs {1 / speedup - 1:+.1%}",
        f"{run['peak_memory']['bytes'] / 1e9:.2f} GB",
    ]


def run_benchmark(host: Host, name: str, rounds: int, arguments: list[str]) -> None:
    device = comfy.model_management.get_torch_device()
    if device.type == "cpu":
        raise HarnessError("--full-size needs a GPU that holds the model in bf16.")
    subject = SUBJECTS[name]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        say(f"Writing random weights to {scratch}")
        architectures.save(
            architectures.in_bf16(subject.build, device), Path(scratch, FILE), torch.bfloat16
        )
        comfy.model_management.soft_empty_cache()
        folders = (("diffusion_models", Path(scratch)),)
        options = replace(DEMO_SERVER, model_folders=folders, arguments=tuple(arguments))
        with running_server(host, options) as server:
            results = {}
            for variant in VARIANTS:
                say(f"Measuring {variant}")
                results[variant] = measure(server.client, subject, variant, rounds)
    plain_seconds = results["plain"][0]
    rows = [_row(name, seconds, plain_seconds, run) for name, (seconds, run) in results.items()]
    print(markdown_table(["Variant", "Sampler", "Blocks run", "Measured", "Torch's peak"], rows))
    print(
        f"\nRandom weights of {subject.description}, {subject.steps} euler steps at cfg "
        f"{subject.cfg:g}, median of {rounds} rounds, on {name_of(device)}."
    )
