"""Core's patches and look-alikes of other packs' nodes give in workers what they give alone."""

import comfy.ldm.modules.attention
import comfy.sd
import pytest
import torch
from comfy import model_management as management
from comfy_extras.nodes_nag import NAGuidance
from comfy_extras.nodes_slg import SkipLayerGuidanceDiT, SkipLayerGuidanceDiTSimple
from comfy_extras.nodes_torch_compile import TorchCompileModel

from slipstream.harness.demo.sampling import random_text
from support.models import cache_dit, empty_latent, sample
from support.patches import seeded
from support.workers import in_workers
from support.workers.loading import alone, assert_close, spread

pytestmark = pytest.mark.usefixtures("two")
ULYSSES, RING, CFG = {"layout": "ulysses"}, {"layout": "ring"}, {"cfg_parallel": True}
SHARDED, TENSOR = {"weights": "sharded"}, {"weights": "tensor_parallel"}


@pytest.fixture(autouse=True)
def _as_comfyui_runs_nodes():
    with torch.inference_mode():
        yield


def job(model, steps=2, **options):
    return sample(model, steps, empty_latent(model, side=10, frames=3), **{"cfg": 2.0, **options})


def assert_same_effect(patch, kind, options, **job_options):
    expected, ours = (job(patch(m), **job_options) for m in (alone(kind), spread(kind, **options)))
    assert (expected.latent - job(alone(kind)).latent).abs().max() > 5e-4
    assert_close(ours, expected)
    return ours


SKIP_LAYERS = {
    "whole": lambda model: SkipLayerGuidanceDiT.execute(model, 2.0, 0.0, 1.0, "0", "1")[0],
    "simple": lambda model: SkipLayerGuidanceDiTSimple.execute(model, 0.0, 1.0, "0", "1")[0],
}


@pytest.mark.thorough(node="whole", kind="flux_3_heads")
@pytest.mark.thorough(node="simple", kind="wan_2_heads")
@pytest.mark.parametrize("options", [ULYSSES, CFG, SHARDED, TENSOR], ids=str)
@pytest.mark.parametrize("kind", ["flux_3_heads", "wan_2_heads"])
@pytest.mark.parametrize("node", SKIP_LAYERS)
def test_skip_layer_guidance(node, kind, options):
    assert_same_effect(SKIP_LAYERS[node], kind, options)


@pytest.mark.parametrize("options", [ULYSSES, RING, CFG, SHARDED], ids=str)
def test_nag(options):
    assert_same_effect(lambda m: NAGuidance.execute(m, 9.0, 1.0, 5.0)[0], "flux_3_heads", options)


def set_model_optimized_attention(model, backend):
    """As the method of this name in newer ComfyUI."""

    def optimized_attention_override(_, *args, **kwargs):
        return backend(*args, **kwargs)

    model = model.clone()
    options = model.model_options["transformer_options"]
    options["optimized_attention_override"] = optimized_attention_override
    return model


def test_a_chosen_attention_back_end_runs_in_the_workers():
    model, backend = spread("wan_2_heads", **ULYSSES), comfy.ldm.modules.attention.attention_split
    job(model)
    run = model.model.remote.workers.run
    run(in_workers.count_split_attention, 60)
    assert_close(job(set_model_optimized_attention(model, backend)), job(alone("wan_2_heads")))
    assert run(in_workers.split_attention_calls, 60) == [2 * 3 * 2] * 2  # steps, blocks, attentions


def test_torch_compile_runs_in_the_workers_and_no_later_run_compiles():
    model = TorchCompileModel.execute(spread("wan_2_heads", **ULYSSES), "aot_eager")[0]
    graphs = []
    for patch in (lambda model: model, cache_dit, lambda model: model):
        graphs.append(model.model.remote.workers.run(in_workers.graphs_compiled, 60)[0])
        assert_close(job(patch(model), 4), job(patch(alone("wan_2_heads")), 4))
    graphs.append(model.model.remote.workers.run(in_workers.graphs_compiled, 60)[0])
    assert graphs[0] < graphs[1] == graphs[3]


class TilesOnACanvas:
    """As Tiled Diffusion's wrapper."""

    def __call__(self, apply, call):
        self.canvas = torch.zeros_like(call["input"])
        for tile in ((..., slice(4)), (..., slice(4, None))):
            result = apply(call["input"][tile], call["timestep"], **call["c"])
            self.canvas[tile] += result
        return self.canvas


@pytest.mark.parametrize("options", [CFG, {}], ids=str)
def test_a_wrapper_that_keeps_state_is_never_run_in_two_lanes(options):
    def tiled(model):
        model = model.clone()
        model.set_model_unet_function_wrapper(TilesOnACanvas())
        return model

    message = assert_same_effect(tiled, "wan_2_heads", options).run["parallel"]["message"]
    assert ("cfg_parallel was left off, because another node wraps" in message) == bool(options)


@pytest.mark.parametrize("options", [ULYSSES, SHARDED, TENSOR], ids=str)
def test_a_control_lora_that_widens_the_first_layer(options):
    weights = {
        "diffusion_model.img_in.lora_A.weight": seeded(4, 128) * 0.1,
        "diffusion_model.img_in.lora_B.weight": seeded(384, 4) * 0.1,
        "diffusion_model.img_in.reshape_weight": torch.tensor([384, 128]),
    }
    depth = {"concat_latent_image": seeded(1, 16, 10, 10)}
    texts = {"positive": random_text(1, **depth), "negative": random_text(2, **depth)}
    ours = spread("flux_3_heads", **options)
    first, second = (
        job(comfy.sd.load_lora_for_models(model, None, weights, 1.0, 0)[0], **texts)
        for model in (ours, alone("flux_3_heads"))
    )
    assert_close(first, second)
    assert_close(job(ours), job(alone("flux_3_heads")))


@pytest.mark.parametrize("options", [{}, SHARDED], ids=str)
def test_a_node_that_calls_a_layer_before_sampling(options):
    def embedded(model):
        layer = model.model.diffusion_model.text_embedding.to("cpu")
        return layer(random_text(1)[0][0])

    torch.testing.assert_close(embedded(spread("wan", **options)), embedded(alone("wan")))


class ExtraOptions:
    """As RES4LYF's, which only its own sampler reads."""


def with_option(model, name):
    model = model.clone()
    model.model_options["transformer_options"][name] = ExtraOptions()
    return model


def test_another_packs_option_is_refused_only_if_the_model_reads_it():
    model = spread("wan", **RING)
    assert_close(job(with_option(model, "ExtraOptions")), job(alone("wan")))
    with pytest.raises(Exception, match="the option 'rope_options', which this model reads"):
        job(with_option(model, "rope_options"))


def test_a_node_that_loads_the_models_again_in_mid_run_leaves_the_caches_alone():
    """As a ControlNet does once it has used its VAE."""

    def as_control_net(step, *_):
        if step == 2:
            management.load_models_gpu(management.loaded_models(only_currently_used=True))

    ours, expected = (
        job(cache_dit(model), 7, callback=as_control_net)
        for model in (spread("wan", **RING), alone("wan"))
    )
    assert ours.reused_steps == expected.reused_steps != []
    assert_close(ours, expected)
