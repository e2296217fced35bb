"""A seeded property test over models, samplers, schedules, batches, CFG and cache settings."""

import comfy.samplers
from hypothesis import given, settings
from hypothesis import strategies as st

from slipstream.cache_backends.cache_dit import CALIBRATORS
from support.models import auto_cache, cache_dit, empty_latent, sample, teacache
from support.zoo import job_for, specimen_model

MODELS = ["FLUX.1 dev, schnell, Fill", "Wan 2.1 and 2.2 T2V, I2V, 5B", "Qwen-Image", "Lumina2"]
# dpm_adaptive takes hundreds of evaluations on random weights.
SAMPLERS = [name for name in comfy.samplers.SAMPLER_NAMES if name != "dpm_adaptive"]
limits, devices = st.integers(-1, 4), st.sampled_from(["auto", "default", "cpu"])
window = {"start_percent": st.floats(0, 0.5), "end_percent": st.floats(0.5, 1)}
caches = st.one_of(
    st.tuples(
        st.just(teacache),
        st.fixed_dictionaries(
            {"threshold": st.floats(0, 10)},
            optional={"max_consecutive_skips": limits, "cache_device": devices, **window},
        ),
    ),
    st.tuples(
        st.just(cache_dit),
        st.fixed_dictionaries(
            {"threshold": st.floats(0.2, 1), "calibrator": st.sampled_from(CALIBRATORS)},
            optional={
                **{"Fn": st.integers(1, 2), "Bn": st.integers(0, 1), "warmup": st.integers(0, 3)},
                **{"max_continuous_cached_steps": limits, "max_cached_steps": limits},
                **{"taylorseer_order": st.integers(1, 4), "cache_device": devices, **window},
            },
        ),
    ),
    st.tuples(st.just(auto_cache), st.fixed_dictionaries({"speedup": st.floats(1, 10)})),
)


@settings(max_examples=100)
@given(
    name=st.sampled_from(MODELS),
    cache=caches,
    steps=st.integers(1, 10),
    batch=st.integers(1, 3),
    job=st.fixed_dictionaries(
        {
            "sampler": st.sampled_from(SAMPLERS),
            "scheduler": st.sampled_from(comfy.samplers.SCHEDULER_NAMES),
            "cfg": st.sampled_from([1.0, 4.0]),
            "denoise": st.sampled_from([1.0, 0.6]),
        }
    ),
)
def test_finite_output_and_true_counts(name, cache, steps, batch, job):
    model, (node, cache_settings) = specimen_model(name), cache
    job = job | job_for(name) | {"latent": empty_latent(model, batch, side=4, frames=1) + 0.1}
    try:
        result = sample(node(model, **cache_settings), steps, **job)  # which checks finiteness
    except Exception as failure:
        try:
            sample(model, steps, **job)
        except type(failure):
            return  # ComfyUI fails on this job by itself
        raise
    assert result.blocks == (result.run["blocks_run"] or 0)
    assert result.run["calls_reused"] == sum(call["reused"] for call in result.calls)
