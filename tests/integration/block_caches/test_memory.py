"""How many tensors of the hidden state's size are alive, counted by the garbage collector."""

import gc

import pytest
import torch

from support.models import cache_dit, empty_latent, sample, shared_model, teacache

SIDE = 14  # 49 tokens a frame: a size that no weight has


def hidden_tensors():
    tensors = (o for o in gc.get_objects() if type(o) is torch.Tensor and o.shape[1:] == (49, 128))
    return len({tensor.untyped_storage().data_ptr() for tensor in tensors})


def held_between_steps(model, steps):
    counts = []
    latent = empty_latent(model, side=SIDE, frames=1)
    sample(model, steps, latent, callback=lambda *_: counts.append(hidden_tensors()))
    return max(counts)


@pytest.mark.parametrize(
    ("node", "kind", "settings", "expected"),
    [
        (teacache, "flux", {}, 2),
        (teacache, "wan", {}, 1),
        (cache_dit, "flux", {}, 2),
        (cache_dit, "wan", {}, 2),
        (cache_dit, "wan", {"calibrator": "taylorseer"}, 3),
        (cache_dit, "wan", {"calibrator": "taylorseer", "taylorseer_order": 2}, 4),
        (cache_dit, "wan", {"calibrator": "foca"}, 5),
        (cache_dit, "wan", {"calibrator": "dmd"}, 11),
    ],
)
def test_tensors_held_per_stream_are_as_documented(node, kind, settings, expected):
    assert held_between_steps(node(shared_model(kind), **settings), 24) == expected


@pytest.mark.parametrize(("node", "expected"), [(teacache, 1), (cache_dit, 2)])
def test_computing_a_step_holds_no_more_than_resting(node, expected):
    def peak(apply):
        counts = []

        def spy(args, extra):
            counts.append(hidden_tensors())
            return extra["original_block"](args)

        model = shared_model("wan").clone()
        model.set_model_patch_replace(spy, "dit", "double_block", 2)
        sample(apply(model), 8, empty_latent(model, side=SIDE, frames=1))
        return max(counts)

    assert peak(node) - peak(lambda model: model) == expected


@pytest.mark.thorough(dtype=torch.bfloat16)
@pytest.mark.slow
def test_memory_is_flat_in_the_steps(cached, wan):
    assert 0 < held_between_steps(cached(wan), 6) == held_between_steps(cached(wan), 60)


@pytest.mark.thorough(dtype=torch.bfloat16)
def test_nothing_is_held_after_fifty_runs(cached, wan):
    patched, latent = cached(wan), empty_latent(wan, side=SIDE, frames=1)
    gc.disable()  # reference counting alone must free them
    try:
        for seed in range(50):
            assert sample(patched, 4, latent, seed=seed).reused_steps
        assert hidden_tensors() == 0
    finally:
        gc.enable()


def test_a_kept_traceback_holds_no_cache(cached, wan):
    def fail(step, *_):
        if step == 3:
            raise RuntimeError("stop")

    with pytest.raises(RuntimeError) as kept:
        sample(cached(wan), 6, empty_latent(wan, side=SIDE, frames=1), callback=fail)
    assert kept.traceback
    assert hidden_tensors() == 0
