"""NCCL ranks. On one card they share it; SLIPSTREAM_TEST_DEVICES names other devices."""

import os

import comfy.model_management
import pytest
import torch

from slipstream.nodes.parallel.sequence_parallel_loader import SequenceParallelLoader
from slipstream.runtime.devices import has_nccl
from slipstream.runtime.parallel.weights.files import ModelFile
from slipstream.runtime.parallel.worker.attention import partial_attention
from support import patches
from support.models import cache_dit, empty_latent, sample, teacache
from support.workers.loading import FOLDER, alone, spread
from support.workers.quantised import quantised_file
from support.workers.vaes import decoded, encoded, spread_vae, whole_vae

DEVICES = os.environ.get("SLIPSTREAM_TEST_DEVICES", "cuda:0,cuda:0")
pytestmark = [pytest.mark.devices("cuda"), pytest.mark.skipif(not has_nccl(), reason="needs NCCL")]


@pytest.fixture(scope="module", autouse=True)
def _one_pool():
    return spread("wan", DEVICES)


def job(model):
    return sample(model, 6, empty_latent(model, side=10, frames=3), cfg=2.0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_over_some_of_the_keys(dtype):
    q, k, v = (
        torch.randn(2, tokens, 3, 128, device="cuda", dtype=dtype) for tokens in (37, 41, 41)
    )
    result = partial_attention(q, k, v)
    out, lse = result[..., :-1], result[..., -1]
    scores = torch.einsum("bqhd,bkhd->bqhk", q.float(), k.float()) / 128**0.5
    torch.testing.assert_close(lse.float(), scores.logsumexp(-1), rtol=0, atol=0.03)
    torch.testing.assert_close(
        out.float(),
        torch.einsum("bqhk,bkhd->bqhd", scores.softmax(-1), v.float()),
        rtol=0,
        atol=0.03,
    )


@pytest.mark.parametrize("patch", [lambda model: model, patches.lora, teacache, cache_dit])
@pytest.mark.parametrize(
    "options",
    [
        {"layout": "ulysses"},
        {"layout": "ring"},
        {"cfg_parallel": True},
        {"weights": "sharded"},
        {"weights": "tensor_parallel"},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["flux_3_heads", "wan_3_heads"])
def test_same_as_one_process(kind, options, patch):
    assert job(patch(spread(kind, DEVICES, **options))).error(job(patch(alone(kind)))) < 0.02


@pytest.mark.parametrize("weights", ["replicated", "sharded", "tensor_parallel"])
def test_unloading_frees_the_workers_vram(weights):
    model = spread("flux_3_heads", DEVICES, weights=weights)
    job(model)
    assert model.loaded_size() > 0
    before = torch.cuda.mem_get_info()[0]
    comfy.model_management.unload_all_models()
    assert torch.cuda.mem_get_info()[0] > before


@pytest.mark.parametrize("kind", ["flux", "wan"])
def test_the_vae(kind):
    ours, whole = spread_vae(kind, DEVICES), whole_vae(kind)
    pictures = decoded(whole, 15, 8)
    assert (decoded(ours, 15, 8) - pictures).abs().mean() < 0.01  # they compute in bf16
    latent = encoded(whole, pictures)
    assert (encoded(ours, pictures) - latent).norm() < 0.05 * latent.norm()


@pytest.mark.parametrize("weights", ["replicated", "sharded"])
@pytest.mark.parametrize("storage", ["Q8_0", "Q4_0", "scaled fp8"])
@torch.inference_mode()
def test_quantised_files(storage, weights):
    name = quantised_file("flux_3_heads", storage).name
    ours = SequenceParallelLoader.execute(name, "default", DEVICES, weights=weights)[0]
    one = ModelFile(str(FOLDER / name)).load()
    assert job(patches.lora(ours)).error(job(patches.lora(one))) < 0.02
