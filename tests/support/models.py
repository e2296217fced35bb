"""Tiny random-weight models, loaded and sampled by real ComfyUI."""

import gc
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch

from slipstream.harness.demo import architectures, sampling
from slipstream.nodes.auto_cache import ApplyAutoCache
from slipstream.nodes.cache_dit import ApplyCacheDiT
from slipstream.nodes.learn_profile import LearnProfile
from slipstream.nodes.step_timing import StepTiming
from slipstream.nodes.teacache import ApplyTeaCache
from slipstream.runtime.reporting import journal

DEPTH = 4
BLOCK_LISTS = (
    *("double_blocks", "single_blocks", "blocks", "vace_blocks", "transformer_blocks", "layers"),
    *("joint_blocks", "double_stream_blocks", "single_stream_blocks", "single_layers"),
)
NETWORKS = {
    "flux": lambda: architectures.flux(double=2, single=2),
    "flux_fill": lambda: architectures.flux(double=2, single=2, in_channels=96),
    "wan": lambda: architectures.wan(depth=DEPTH),
    "wan21_i2v": lambda: architectures.wan(depth=DEPTH, in_dim=36, model_type="i2v"),
    "wan22_i2v": lambda: architectures.wan(depth=DEPTH, in_dim=36),
    "wan22_5b": lambda: architectures.wan(depth=DEPTH, in_dim=48, out_dim=48),
    "vace": lambda: architectures.wan(depth=DEPTH, vace_layers=2, vace_in_dim=96),
}


def fresh_model(kind, dtype=None, seed=0):
    torch.manual_seed(seed)
    model = sampling.loaded(NETWORKS[kind]())
    if dtype not in (None, torch.float32):
        model.set_model_compute_dtype(dtype)
    return model


shared_model = cache(fresh_model)


def empty_latent(model, batch=1, side=8, frames=2):
    form = model.model.latent_format
    video = [frames] if form.latent_dimensions == 3 else []
    return torch.zeros(batch, form.latent_channels, *video, side, side)


def teacache(model, threshold=10.0, **settings):
    return ApplyTeaCache.execute(model, rel_l1_thresh=threshold, **settings)[0]


def cache_dit(model, threshold=0.99, **settings):
    return ApplyCacheDiT.execute(model, **{"rdt": threshold, "warmup": 2, **settings})[0]


def timed(model):
    return StepTiming.execute(model)[0]


@contextmanager
def counting_blocks(model):
    """Counts at the modules themselves, apart from anything that Slipstream reports."""
    network, ran = model.model.diffusion_model, []
    blocks = [block for name in BLOCK_LISTS for block in getattr(network, name, [])]
    handles = [block.register_forward_hook(lambda *_: ran.append(1)) for block in blocks]
    try:
        yield ran
    finally:
        for handle in handles:
            handle.remove()


@dataclass
class Sampled:
    latent: torch.Tensor
    blocks: int
    run: dict | None

    @property
    def calls(self):
        return [call for step in self.run["steps"] for call in step["calls"]]

    @property
    def reused_steps(self):
        return [step["index"] for step in self.run["steps"] if step["state"] == "reused"]

    @property
    def message(self):
        return self.run["cache"]["message"]

    def equals(self, other):
        return torch.equal(self.latent, other.latent)

    def error(self, reference):
        return float((self.latent - reference.latent).norm() / reference.latent.norm())


def flat(latent):
    """LTX-2's latent is a video and an audio."""
    return torch.cat([part.flatten() for part in latent.unbind()]) if latent.is_nested else latent


def sample(model, steps=6, latent=None, **options):
    journal.current_runs()
    with counting_blocks(model) as ran:
        latent = empty_latent(model) if latent is None else latent
        result = flat(sampling.sample(model, latent, steps, **options))
    runs = journal.current_runs()
    assert result.isfinite().all()
    return Sampled(result, len(ran), runs[-1] if runs else None)


def auto_cache(model, speedup=2.0, profile=""):
    return ApplyAutoCache.execute(model, speedup, profile)[0]


def learning(model, name="p"):
    return LearnProfile.execute(model, name)[0]


def learn(model, steps, name="p", queues=2, **job):
    """Returns the last run."""
    return [sample(learning(model, name), steps, seed=100 + i, **job) for i in range(queues)][-1]


def cached_tensors():
    """Returns the tensors that block caches hold now, found through the garbage collector."""
    pending = [o for o in gc.get_objects() if type(o).__name__ in ("TeaCache", "CacheDiT")]
    seen, tensors = set(), []
    while pending:
        if torch.is_tensor(item := pending.pop()):
            tensors.append(item)
        elif id(item) not in seen and not callable(item):
            seen.add(id(item))
            pending += gc.get_referents(item)
    return tensors
