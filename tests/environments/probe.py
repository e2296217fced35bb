"""Run by an environment's own Python: starts ComfyUI's nodes and tries each of ours.

probe.py COMFYUI PACK [workers] prints, as JSON, "works" or the error message for each node.
"""

import asyncio
import importlib
import json
import sys
import tempfile
from pathlib import Path

comfyui, pack = map(Path, sys.argv[1:3])
sys.path[:1] = [str(comfyui), str(pack.parent)]
importlib.import_module("comfy.cli_args").args.cpu = True
importlib.import_module("comfy.cli_args").args.use_pytorch_cross_attention = True

import folder_paths  # noqa: E402
import nodes  # noqa: E402
import torch  # noqa: E402

assert asyncio.run(nodes.load_custom_node(str(pack))), "ComfyUI could not load the pack"
sampling = importlib.import_module(f"{pack.name}.harness.demo.sampling")
network = sampling.architectures.flux(width=384, double=2, single=2)
model = sampling.loaded(network)


def execute(node, *args, **inputs):
    return nodes.NODE_CLASS_MAPPINGS[f"Slipstream{node}"].execute(*args, **inputs)[0]


def sample(patched):
    return sampling.sample(patched, torch.zeros(1, 16, 8, 8), 12)


plain = sample(model)


def cache(node, **inputs):
    error = (sample(execute(node, model, **inputs)) - plain).norm() / plain.norm()
    assert (error == 0) if node == "StepTiming" else (0 < error < 0.3)


def encode_cache():
    vae = importlib.import_module(f"{pack.name}.harness.demo.standins.encoders").image_vae(32, 1)
    pixels, cached = torch.rand(1, 32, 32, 3), execute("EncodeCache", vae)
    assert torch.equal(cached.encode(pixels), cached.encode(pixels))


def loader():
    with tempfile.TemporaryDirectory() as folder:
        sampling.architectures.save(network, Path(folder, "tiny.safetensors"))
        folder_paths.add_model_folder_path("diffusion_models", folder)
        for layout in ("ulysses", "ring"):
            shared = execute(
                "SequenceParallelLoader", "tiny.safetensors", "default", "cpu,cpu", layout
            )
            torch.testing.assert_close(sample(shared), plain, atol=1e-3, rtol=1e-3)


def outcome(trial, *args, **kwargs):
    try:
        with torch.inference_mode():
            trial(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "works"


outcomes = {
    "Apply Auto Cache": outcome(cache, "AutoCache"),
    "Apply TeaCache": outcome(cache, "TeaCache", rel_l1_thresh=10),
    "Per-Step Timing": outcome(cache, "StepTiming"),
    "Apply Cache-DiT": outcome(cache, "CacheDiT", rdt=0.99, calibrator="taylorseer"),
    "Per-Image Encode Cache": outcome(encode_cache),
}
if "workers" in sys.argv[3:]:
    outcomes["Sequence-Parallel Loader"] = outcome(loader)
print("OUTCOMES", json.dumps(outcomes))
