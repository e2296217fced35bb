"""The Parallel VAE Loader's VAE equals whole decoding and encoding, within 1e-4 in fp32."""

import comfy.model_management
import nodes
import pytest
import torch

from slipstream.nodes.encode_cache import EncodeCache
from slipstream.nodes.parallel import parallel_vae_loader
from slipstream.nodes.parallel.parallel_vae_loader import ParallelVAELoader
from slipstream.runtime.parallel.host.workers import Workers
from support.graphs import ended
from support.models import sample
from support.patches import seeded
from support.workers.loading import processes_of, spread, workers_of
from support.workers.vaes import decoded, encoded, spread_vae, vae_file, whole_vae


def assert_same(ours, expected):
    assert expected.std() > 0.05  # a picture that is clipped everywhere would hide any seam
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


@pytest.fixture
def ranks_used(monkeypatch):
    counts, run = [], Workers.run

    def counted(self, command, *args, **kwargs):
        counts.extend([len(command)] if isinstance(command, list) else [])
        return run(self, command, *args, **kwargs)

    monkeypatch.setattr(Workers, "run", counted)
    return counts


@pytest.mark.parametrize(
    ("kind", "pool", "rows"),
    [
        *(("flux", "two", 7), ("wan", "two", 7), ("wan", "three", 8), ("wan", "four", 11)),
        pytest.param("flux", "four", 9, marks=pytest.mark.thorough),
        pytest.param("flux2", "two", 5, marks=pytest.mark.thorough),
        pytest.param("wan22", "two", 5, marks=pytest.mark.thorough),  # a file of 2.8 GB
    ],
)
def test_decoding_and_encoding_at_odd_sizes(request, ranks_used, kind, pool, rows):
    devices = request.getfixturevalue(pool)
    ours, whole = spread_vae(kind, devices), whole_vae(kind)
    pictures = decoded(whole, rows)
    assert_same(decoded(ours, rows), pictures)
    uneven = torch.nn.functional.pad(pictures, (0, 0, 1, 2, 3, 0))  # which ComfyUI crops
    assert_same(encoded(ours, uneven), encoded(whole, uneven))
    assert ranks_used == [devices.count("cpu")] * 2


def test_a_batch_keeps_its_pictures_statistics_apart(two):
    latents = seeded(2, 16, 5, 3) * torch.tensor([0.2, 2]).view(2, 1, 1, 1)
    with torch.inference_mode():
        assert_same(spread_vae("flux").decode(latents), whole_vae("flux").decode(latents))


def test_too_few_rows_go_to_one_worker(two, ranks_used):
    assert_same(decoded(spread_vae("wan"), 3), decoded(whole_vae("wan"), 3))
    assert ranks_used == [1]


@torch.inference_mode()
def test_the_tiled_node(two):
    latent = {"samples": seeded(1, 16, 2, 12, 5)}
    decode = nodes.VAEDecodeTiled().decode
    assert_same(*(decode(vae("wan"), latent, 64, 16)[0] for vae in (spread_vae, whole_vae)))


def test_it_shares_the_models_workers_and_survives_unloading(two):
    model, before = spread("wan"), set(workers_of())
    vae = spread_vae("wan")
    sample(model, 1)
    first = decoded(vae)
    comfy.model_management.unload_all_models()
    assert torch.equal(decoded(vae), first)
    assert set(workers_of()) == before


def test_it_survives_a_killed_worker(two):
    vae = spread_vae("wan")
    first, worker = decoded(vae), processes_of(spread("wan"))[0]
    worker.kill()
    assert ended([worker])
    assert torch.equal(decoded(vae), first)


def test_with_the_encode_cache(two, ranks_used):
    cached, pictures = EncodeCache.execute(vae=spread_vae("wan"))[0], seeded(1, 40, 24, 3).sigmoid()
    for _ in range(2):
        assert_same(encoded(cached, pictures), encoded(whole_vae("wan"), pictures))
    assert ranks_used == [2]


@pytest.mark.parametrize(
    ("kind", "devices", "why"),
    [("tiny", "cpu,cpu", "only the VAEs of"), ("wan", "auto", "one device")],
)
def test_it_says_why_it_loads_plainly(kind, devices, why):
    result = ParallelVAELoader.execute(vae_file(kind), devices)
    (note,) = result.ui["slipstream_note"]
    assert note.startswith("Loaded plainly") and why in note
    assert torch.equal(decoded(result[0]), decoded(whole_vae(kind)))


def test_auto_without_nccl_loads_plainly(monkeypatch):
    monkeypatch.setattr(parallel_vae_loader, "gpu_count", lambda: 2)
    monkeypatch.setattr(parallel_vae_loader, "has_nccl", lambda: False)
    (note,) = ParallelVAELoader.execute(vae_file("wan")).ui["slipstream_note"]
    assert note.startswith("Loaded plainly") and "no NCCL" in note
