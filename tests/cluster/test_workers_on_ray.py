"""The loader's workers on two hosts, through a real ComfyUI server.

Workers take long to start, so the tests are in an order in which most find them running.
"""

import shutil
import time
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from environments.hosts import wait_until
from slipstream.harness.demo.swap import DEMO_SERVER
from slipstream.harness.errors import HarnessError
from slipstream.harness.host import PACK_ROOT, Host
from slipstream.harness.media.fidelity import psnr, result_frames
from slipstream.harness.runner import run_prompt
from slipstream.harness.server import ServerOptions, running_server
from support.workers.loading import model_file
from support.workers.vaes import vae_file

RAY = "ray:cpu,cpu"
CACHES = {
    "Cache-DiT": {"class_type": "SlipstreamCacheDiT", "inputs": {"Fn": 1, "Bn": 0, "warmup": 2}},
    "Auto Cache": {"class_type": "SlipstreamAutoCache", "inputs": {"speedup": 2}},
}
CACHES["Cache-DiT"]["inputs"] |= {
    "rdt": 0.99,
    "max_continuous_cached_steps": 3,
    "calibrator": "none",
}


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def graph(devices, cache=None, steps=8, cfg=1.0, **options):
    file = {"unet_name": model_file("wan_2_heads").name, "weight_dtype": "default"}
    prompt = {
        "loader": node("SlipstreamSequenceParallelLoader", **file, devices=devices, **options)
    }
    if cache:
        prompt["cache"] = node(
            CACHES[cache]["class_type"], **CACHES[cache]["inputs"], model=["loader", 0]
        )
    links = {"model": ["timing", 0], "positive": ["a", 0], "negative": ["b", 0]}
    settings = {
        "seed": 1,
        "steps": steps,
        "cfg": cfg,
        "sampler_name": "euler",
        "scheduler": "simple",
    }
    return prompt | {
        "timing": node("SlipstreamStepTiming", model=[list(prompt)[-1], 0], always_resample=True),
        "clip": node("DemoCLIPLoader"),
        "a": node("CLIPTextEncode", clip=["clip", 0], text="a red ball"),
        "b": node("CLIPTextEncode", clip=["clip", 0], text="a blue box"),
        "latent": node("EmptyHunyuanLatentVideo", width=80, height=80, length=9, batch_size=1),
        "sampler": node("KSampler", **links, **settings, latent_image=["latent", 0], denoise=1.0),
        "save": node("SaveLatent", samples=["sampler", 0], filename_prefix="latent"),
    }


@pytest.fixture(scope="module")
def own(cluster, pytestconfig):
    host = Host(cluster.comfyuis[0], pytestconfig.host.python, pinned=False)
    with running_server(host, ServerOptions(cpu=True, packs=DEMO_SERVER.packs)) as server:
        yield server


@pytest.fixture(scope="module")
def queue(own, tmp_path_factory):

    def run(prompt, listener=None):
        folder = tmp_path_factory.mktemp("run")
        result = run_prompt(own.client, prompt, folder, 240, listener, every_node=False)
        return load_file(next(folder.glob("*.latent")))["latent_tensor"], result, folder

    return run


def pictures(queue, devices):
    _, result, folder = queue(
        graph(devices)
        | {
            "vae": node("SlipstreamParallelVAELoader", vae_name=vae_file("wan"), devices=devices),
            "decode": node("VAEDecode", samples=["sampler", 0], vae=["vae", 0]),
            "pictures": node("SaveImage", images=["decode", 0], filename_prefix="p"),
        }
    )
    return result_frames(result, folder)


CASES = [
    ({}, "Ring 2"),
    ({"cache": "Cache-DiT"}, "Ring 2"),
    ({"cache": "Auto Cache"}, "Ring 2"),
    ({"cfg": 3.0}, "CFG 2"),
    ({"layout": "ulysses"}, "Ulysses 2"),
    ({"weights": "sharded", "cache": "Cache-DiT"}, "Ring 2"),
    ({"weights": "tensor_parallel"}, "Tensor 2"),
]


@pytest.fixture(scope="module", autouse=True)
def alone(queue):
    """The results without workers. They come first, since such a prompt releases any workers."""
    latents = [queue(graph("auto", **options))[0] for options, _ in CASES]
    return SimpleNamespace(latents=latents, pictures=pictures(queue, "auto"))


@pytest.mark.parametrize(
    ("devices", "message"),
    [("ray", "needs 2 GPUs, and the Ray cluster has 0"), ("ray:cpu,cpu,cpu", "needs 3 CPUs")],
)
def test_too_few_devices(queue, devices, message):
    with pytest.raises(HarnessError, match=message):
        queue(graph(devices))


@contextmanager
def replaced(path, make):
    kept = path.rename(path.with_name("kept"))
    try:
        make(kept, path)
        yield
    finally:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        kept.rename(path)


def with_last_byte_changed(source, target):
    target.write_bytes(source.read_bytes()[:-1] + b"#")


def another_pack(source, target):
    for part in ("runtime", "cache_backends", "nodes"):
        shutil.copytree(PACK_ROOT / part, target / part)
    with_last_byte_changed(PACK_ROOT / "runtime/options.py", target / "runtime/options.py")


MODEL = "models/diffusion_models/wan_2_heads_0.safetensors"


@pytest.mark.parametrize(
    ("path", "make", "message"),
    [
        ("comfy/sd.py", with_last_byte_changed, "has another ComfyUI: source"),
        ("custom_nodes/slipstream", another_pack, "has another Slipstream: source"),
        (MODEL, with_last_byte_changed, "needs the same file at .*other host.* there it is .* SHA"),
        (MODEL, lambda *_: None, "needs the same file .* there is no such file"),
    ],
    ids=["ComfyUI", "Slipstream", "other weights", "no weights"],
)
def test_a_host_that_differs_is_named(cluster, own, queue, path, make, message):
    if path != MODEL:  # workers that run have been checked
        own.client.request("POST", "/free", json={"unload_models": True, "free_memory": True})
        wait_until(lambda: not cluster.other.actors(), 30)
    with (
        replaced(cluster.comfyuis[1] / path, make),
        pytest.raises(HarnessError, match=rf"The host 10\.77\.0\.2 {message}"),
    ):
        queue(graph(RAY))


def test_every_layout_and_weights_mode_plain_and_cached(cluster, queue, alone):
    for (options, layout), latent in zip(CASES, alone.latents, strict=True):
        ours, result, _ = queue(graph(RAY, **options))
        torch.testing.assert_close(ours, latent, rtol=0, atol=1e-4)
        (run,) = result["runs"]
        assert run["parallel"]["layout"] == layout
        assert run["parallel"]["devices"] == ["cpu on 10.77.0.1", "cpu on 10.77.0.2"]
        assert (run["calls_reused"] > 0) == ("cache" in options)
    assert len(cluster.head.actors()) == len(cluster.other.actors()) == 1


def test_the_vae_shares_the_workers_and_unloading_releases_them(cluster, own, queue, alone):
    ours = pictures(queue, RAY)
    assert len(cluster.other.actors()) == 1
    own.client.request("POST", "/free", json={"unload_models": True})
    wait_until(lambda: not cluster.head.actors() + cluster.other.actors(), 30)
    assert psnr(ours, pictures(queue, RAY)) == float("inf")  # the same loaders, on new workers
    assert psnr(ours, alone.pictures) > 60


@pytest.mark.parametrize("harm", [pytest.param("killed", marks=pytest.mark.thorough), "cut off"])
def test_a_host_that_is_lost_in_mid_step(cluster, own, queue, alone, harm):
    expected, harmed_at = alone.latents[0], []

    def meddle(kind, data):
        if kind == "progress" and not harmed_at:
            cluster.other.kill() if harm == "killed" else cluster.other.set_link("down")
            harmed_at.append(time.monotonic())

    with pytest.raises(HarnessError, match=r"cpu on 10\.77\.0\.\d.* the next prompt starts new"):
        queue(graph(RAY, steps=2000, timeout=10), meddle)
    assert time.monotonic() - harmed_at[0] < 10 + 5  # the workers are stopped before it is told
    with pytest.raises(HarnessError, match="needs 2 CPUs, and the Ray cluster has 1"):
        queue(graph(RAY, timeout=10))
    cluster.rejoin()
    torch.testing.assert_close(queue(graph(RAY, timeout=10))[0], expected, rtol=0, atol=1e-4)


def test_a_killed_server_releases_the_workers(cluster, own, queue):
    """Last, since it ends the server."""
    queue(graph(RAY))
    assert cluster.other.actors()
    psutil.Process(own.pid).kill()
    wait_until(lambda: not cluster.head.actors() + cluster.other.actors(), 30)
