"""torch.compile, set up as core's TorchCompileModel does."""

import shutil

import pytest
import torch
import torch._inductor.metrics
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_torch_compile import TorchCompileModel, skip_torch_compile_dict

from slipstream.harness.demo import sampling
from slipstream.runtime.reporting import journal
from support import patches
from support.models import auto_cache, cache_dit, teacache, timed
from support.zoo import job_for, specimen_model

pytestmark = pytest.mark.slow
WAN, FLUX = "Wan 2.1 and 2.2 T2V, I2V, 5B", "FLUX.1 dev, schnell, Fill"


class Counting:
    """A backend that counts the graphs that it is given, and how often they run."""

    def __init__(self):
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs, **_):
        self.graphs += 1

        def run(*args):
            self.runs += 1
            return graph(*args)

        return run

    def on(self, model):
        model = model.clone()
        set_torch_compile_wrapper(model, self, {"guard_filter_fn": skip_torch_compile_dict})
        return model


@pytest.fixture
def backend():
    torch.compiler.reset()
    return Counting()


def sample(model, name):
    """With no module hooks to count blocks, which would be compiled too."""
    journal.current_runs()
    latent = sampling.sample(model, steps=6, **job_for(name))
    return latent, next(iter(journal.current_runs()), None)


def assert_same(ours, expected):
    torch.testing.assert_close(ours[0], expected[0], rtol=0, atol=1e-4)
    assert ours[1]["blocks_run"] == expected[1]["blocks_run"] < expected[1]["blocks_total"]


@pytest.mark.parametrize("name", [FLUX, WAN, "Lumina2", "Cosmos Predict2"])
def test_either_order_with_no_recompile(backend, name):
    model, graphs = specimen_model(name), []
    first = cache_dit(backend.on(model), 1e-9)
    sampling.sample(
        first, steps=2, **job_for(name), callback=lambda *_: graphs.append(backend.graphs)
    )
    assert 0 < graphs[0] <= 6
    for cached in (teacache, lambda m: cache_dit(m, 1.0), lambda m: cache_dit(m, 0.99, Bn=1)):
        expected = sample(cached(model), name)
        for patched in (cached(backend.on(model)), backend.on(cached(model))):
            before = backend.runs
            assert_same(sample(patched, name), expected)
            assert backend.runs - before >= expected[1]["blocks_run"]
    assert backend.graphs == graphs[0]


def test_a_cache_after_a_compiled_run_and_the_compiled_model_after_that(backend):
    model = specimen_model(WAN)
    compiled = backend.on(model)
    plain, graphs = sample(compiled, WAN)[0], backend.graphs
    for unchanged in (timed(compiled), teacache(compiled, 0.0)):
        assert torch.equal(sample(unchanged, WAN)[0], plain)
    assert sample(auto_cache(compiled, 1.1), WAN)[1]["blocks_run"] is None
    assert backend.graphs == graphs
    assert_same(sample(teacache(compiled), WAN), sample(teacache(model), WAN))
    assert torch.equal(sample(compiled, WAN)[0], plain)


def test_a_patch_that_reads_the_block_index(backend):
    def by_depth(attention, *args, transformer_options, **kwargs):
        return attention(*args, **kwargs) * (1 + transformer_options["block_index"])

    model = specimen_model(FLUX).clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = by_depth
    assert_same(sample(teacache(backend.on(model)), FLUX), sample(teacache(model), FLUX))


def test_every_offloaded_block_with_a_lora_is_compiled(backend):
    model = specimen_model(WAN).clone()
    names = (f"diffusion_model.blocks.{index}.ffn.2.weight" for index in range(4))
    model.add_patches({name: (patches.seeded(64, 128) * 0.05,) for name in names})
    model = patches.offloaded(model)
    expected = sample(teacache(model), WAN)
    with torch._dynamo.config.patch(cache_size_limit=2, fail_on_recompile_limit_hit=True):
        assert_same(sample(teacache(backend.on(model)), WAN), expected)


def test_another_packs_compiled_model(backend):
    model = specimen_model(WAN)
    patched = model.clone()
    network = torch.compile(model.get_model_object("diffusion_model"), backend=backend)
    patched.add_object_patch("diffusion_model", network)
    assert_same(sample(teacache(patched), WAN), sample(teacache(model), WAN))
    assert backend.runs


def test_cuda_graphs_give_way_and_say_so():
    model = TorchCompileModel.execute(specimen_model(WAN), "cudagraphs")[0]
    assert "Warning: CUDA graphs cannot skip" in sample(teacache(model), WAN)[1]["cache"]["message"]


@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler on the CPU")
def test_inductor(backend):
    model = specimen_model(WAN)
    compiled = TorchCompileModel.execute(cache_dit(model), "inductor")[0]
    before = torch._inductor.metrics.generated_kernel_count
    with torch.compiler.config.patch(force_disable_caches=True):
        assert_same(sample(compiled, WAN), sample(cache_dit(model), WAN))
    assert torch._inductor.metrics.generated_kernel_count > before
