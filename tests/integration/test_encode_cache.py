"""Per-Image Encode Cache on ComfyUI's own encoder classes, through its stock nodes."""

import gc
import json
import tempfile
import weakref
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import comfy.clip_vision
import comfy.hooks
import comfy.model_management
import comfy.sd
import comfy.text_encoders.qwen_image
import comfy.text_encoders.qwen_vl
import nodes
import pytest
import torch
from comfy.ldm.wan.vae import WanVAE
from comfy_extras.nodes_qwen import TextEncodeQwenImageEditPlus

from slipstream.harness.demo.standins.encoders import image_vae, randomise
from slipstream.nodes.encode_cache import EncodeCache
from slipstream.nodes.timing_report import build_report
from slipstream.runtime.reporting import journal
from support.patches import seeded

pytestmark = pytest.mark.older_comfyui
A, B, C, D = (seeded(1, 32, 32, 3, seed=seed).sigmoid() for seed in range(4))
small_vae = partial(image_vae, 32, 1)


def vision_encoder(seed=0, kind="clip_vision_model"):
    config = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config |= {"num_hidden_layers": 3, "hidden_act": "gelu", "projection_dim": 16}
    config |= {"image_size": 28, "patch_size": 14, "num_channels": 3, "model_type": kind}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps(config))
        encoder = comfy.clip_vision.ClipVisionModel(str(path))
    randomise(encoder.model, seed)
    return encoder


@cache
def qwen_tokenizer(**options):
    return comfy.text_encoders.qwen_image.QwenImageTokenizer()


def qwen_clip(seed=0):
    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    tower = comfy.text_encoders.qwen_vl.Qwen2VLVisionTransformer

    def small_tower(**options):
        small = {"hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "num_layers": 1}
        return tower(**options | small)

    target = SimpleNamespace(params={}, clip=comfy.text_encoders.qwen_image.te())
    target.tokenizer = lambda **_: qwen_tokenizer()
    with pytest.MonkeyPatch.context() as patch:  # the tower's size is not in any config
        patch.setattr(comfy.text_encoders.qwen_vl, "Qwen2VLVisionTransformer", small_tower)
        options = {"qwen25_7b_model_config": sizes, "dtype": torch.float32}
        clip = comfy.sd.CLIP(target, model_options=options)
    randomise(clip.cond_stage_model, seed)
    return clip


def through_vae(vae, images, prompt=""):
    return nodes.VAEEncode().encode(vae, torch.cat(images))[0]["samples"]


def through_vision(encoder, images, prompt=""):
    return vars(nodes.CLIPVisionEncode().encode(encoder, torch.cat(images), "center")[0])


def through_clip(clip, images, prompt="join them"):
    return TextEncodeQwenImageEditPlus.execute(clip, prompt, None, *images)[0][0][0]


KINDS = {  # how to make it, how to use it, and the module that sees each image
    "vae": (small_vae, through_vae, lambda vae: vae.first_stage_model.encoder),
    "clip": (qwen_clip, through_clip, lambda c: c.cond_stage_model.qwen25_7b.transformer.visual),
    "clip_vision": (vision_encoder, through_vision, lambda encoder: encoder.model.vision_model),
}


class Rig:
    def __init__(self, kind, seed=0):
        make, self.use, module = KINDS[kind]
        self.kind, self.plain, self.batches = kind, make(seed=seed), []
        self.cached = self.wrap(self.plain)
        module(self.plain).register_forward_hook(partial(self._count, kind, self.batches))

    @staticmethod
    def _count(kind, batches, module, inputs, output):
        first = output[0] if isinstance(output, tuple) else output
        batches.append(1 if kind == "clip" else len(first))

    def wrap(self, encoder, **settings):
        return EncodeCache.execute(**{self.kind: encoder}, **settings)[list(KINDS).index(self.kind)]

    def encoded(self, *images, encoder=None, plain=None, **prompt):
        """How many images really ran, for a result that equals the uncached one."""
        expected = self.use(plain or self.plain, images, **prompt)
        self.batches.clear()
        self.result = self.use(encoder or self.cached, images, **prompt)
        torch.testing.assert_close(self.result, expected, rtol=0, atol=1e-4)
        return sum(self.batches)


@pytest.fixture(autouse=True)
def _as_in_comfyui():
    journal.current_tallies()
    with torch.inference_mode():
        yield


@pytest.fixture(params=KINDS)
def rig(request):
    return Rig(request.param)


def test_only_new_images_are_encoded(rig):
    assert isinstance(rig.cached, type(rig.plain))
    assert rig.encoded(A, B, C) == 3
    assert rig.encoded(A, B, D) == 1
    assert rig.encoded(A, B, D, prompt="in other words") == 0
    assert rig.encoded(D, A, C) == 0
    one_pixel = A.clone()
    one_pixel[0, 5, 5, 0] += 0.01
    assert rig.encoded(one_pixel, B) == 1
    (tally,) = build_report(None, None)["encode_caches"]
    assert (tally["encoder"], tally["hits"], tally["misses"]) == (rig.kind, 9, 5)
    assert "9 reused, 5 encoded" in tally["message"]
    assert rig.encoded(A, B, encoder=rig.plain) == 2  # the original is untouched
    assert rig.encoded(A, B, encoder=rig.wrap(rig.plain)) == 0  # as when the node runs again


@pytest.mark.parametrize("kind", ["vae", "clip_vision"])
def test_the_misses_are_encoded_together(kind):
    rig = Rig(kind)
    rig.encoded(B)
    assert (rig.encoded(A, B, C, D), rig.batches) == (3, [3])


def test_another_encoder_is_a_miss(rig):
    other = Rig(rig.kind, seed=1)
    assert rig.encoded(A) == other.encoded(A) == 1
    assert rig.encoded(A) == other.encoded(A) == 0


def test_a_weight_patch_is_a_miss(rig):
    rig.encoded(A)
    before = rig.result
    words = {"vae": "encoder.conv_in", "clip": "visual.merger", "clip_vision": "mlp.fc1"}
    state = rig.plain.patcher.model.state_dict()
    name = next(key for key in state if words[rig.kind] in key and state[key].ndim > 1)
    for encoder in (rig.plain, rig.cached):
        encoder.patcher = encoder.patcher.clone()
        assert encoder.patcher.add_patches({name: (seeded(*state[name].shape),)})
    assert [rig.encoded(A), rig.encoded(A)] == [1, 0]
    with pytest.raises(AssertionError):
        torch.testing.assert_close(rig.result, before)


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_lora_loader_before_or_after_the_node(ours_first):
    rig, layer = Rig("clip"), "text_encoders.qwen25_7b.transformer.visual.merger.mlp.2"
    weights = {
        f"{layer}.lora_up.weight": seeded(128, 2),
        f"{layer}.lora_down.weight": seeded(2, 128),
    }

    def lora(clip):
        return comfy.sd.load_lora_for_models(None, clip, weights, 0, 1.0)[1]

    rig.encoded(A)
    before = rig.result
    patched = lora(rig.cached) if ours_first else rig.wrap(lora(rig.plain))
    assert [rig.encoded(A, encoder=patched, plain=lora(rig.plain)) for _ in range(2)] == [1, 0]
    assert not torch.allclose(rig.result, before, atol=1e-3)
    assert rig.encoded(A) == 0


def test_hook_loras_are_left_uncached():
    rig = Rig("clip")
    hooked = rig.cached.clone()
    hooked.patcher.forced_hooks = comfy.hooks.HookGroup()
    assert [rig.encoded(A, encoder=hooked) for _ in range(2)] == [1, 1]
    assert "hook LoRAs" in journal.current_tallies()[0]["message"]


@pytest.mark.parametrize("kind", ["vae", "clip_vision"])
@pytest.mark.parametrize("images", [(A,), (A, B)], ids=["one", "batch"])
def test_a_caller_may_change_what_it_gets(kind, images):
    rig = Rig(kind)
    for expected in (len(images), 0, 0):
        assert rig.encoded(*images) == expected
        for value in rig.result.values() if kind == "clip_vision" else [rig.result]:
            if torch.is_tensor(value):
                value.zero_()


def test_options_are_part_of_the_key():
    rig, wide = Rig("clip_vision"), seeded(1, 32, 64, 3).sigmoid()
    for crop in (True, False):
        expected = vars(rig.plain.encode_image(wide, crop))
        torch.testing.assert_close(vars(rig.cached.encode_image(wide, crop)), expected)
    rig, large = Rig("vae"), seeded(2, 96, 96, 3).sigmoid()
    for tile in (32, 64, 32):
        expected = rig.plain.encode_tiled(large, tile, tile, 8)
        torch.testing.assert_close(rig.cached.encode_tiled(large, tile, tile, 8), expected)
    assert [(t["hits"], t["misses"]) for t in journal.current_tallies()] == [(0, 2), (2, 4)]


def test_siglip_with_all_its_hidden_states():
    plain = vision_encoder(kind="siglip_vision_model")
    cached = EncodeCache.execute(clip_vision=plain)[2]
    through_vision(cached, [B])
    expected = through_vision(plain, [A, B])
    assert "all_hidden_states" in expected
    torch.testing.assert_close(through_vision(cached, [A, B]), expected, rtol=0, atol=1e-4)


def test_the_frames_of_a_video_are_one_item():
    network = WanVAE(8, 16, temperal_downsample=[False, True, True])
    randomise(network)
    plain = comfy.sd.VAE(network.state_dict())
    cached = EncodeCache.execute(plain)[0]
    for frames in ([A, B, C, D, A], [A, B, C, D, B], [A], [A, B, C, D, A]):
        assert torch.equal(through_vae(cached, frames), through_vae(plain, frames))
    assert [(t["hits"], t["misses"]) for t in journal.current_tallies()] == [(1, 3)]


def test_an_encoder_that_samples_is_left_uncached(caplog):
    plain = small_vae()
    plain.first_stage_model.regularization.sample = True
    cached = EncodeCache.execute(plain)[0]
    results = []
    for vae in (plain, cached):
        torch.manual_seed(0)
        results.append([through_vae(vae, [A, B]) for _ in range(2)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(*results[1])
    assert "draws random samples, so it was left uncached" in caplog.text


def test_a_tiled_fallback_is_not_kept():
    rig, failures = Rig("vae"), [torch.OutOfMemoryError()]

    def run_short_once(*_):
        if failures:
            raise failures.pop()

    rig.plain.first_stage_model.encoder.register_forward_pre_hook(run_short_once)
    rig.cached.encode(A)
    assert "encoded in tiles" in journal.current_tallies()[0]["message"]
    assert [rig.encoded(A), rig.encoded(A)] == [1, 0]


def test_the_least_recently_used_go_first_and_the_limit_holds():
    vae = EncodeCache.execute(small_vae(), max_size_mb=1)[0]
    vae.encode(A)
    for seed in range(40):
        vae.encode(seeded(8, 32, 32, 3, seed=100 + seed))
        vae.encode(A)
    (tally,) = journal.current_tallies()
    assert (tally["hits"], tally["misses"]) == (40, 321)
    vae.encode(seeded(8, 32, 32, 3, seed=100))
    vae.encode(seeded(32, 32, 32, 3, seed=1))
    vae.encode(seeded(8, 32, 32, 3, seed=101))
    (tally,) = journal.current_tallies()
    assert tally["misses"] > 32
    assert 900_000 < tally["stored_bytes"] <= 1_000_000


def test_the_store_keeps_no_model_alive(rig):
    gc.collect()
    store = rig.cached.slipstream_lookup.store
    before = store.size
    rig.encoded(A)
    assert store.size > before
    network = weakref.ref(rig.plain.patcher.model)
    comfy.model_management.unload_all_models()
    gc.disable()  # reference counting alone must free it
    try:
        vars(rig).clear()
        assert network() is None
        assert store.size == before
    finally:
        gc.enable()


def test_what_cannot_be_cached_says_so(caplog):
    with pytest.raises(ValueError, match="needs a vae, a clip or a clip_vision"):
        EncodeCache.execute()
    text_only = SimpleNamespace(cond_stage_model=torch.nn.Linear(1, 1))
    replaced = small_vae()
    replaced.encode = print
    assert EncodeCache.execute(replaced, text_only).args == (replaced, text_only, None)
    assert "no vision tower" in caplog.text
    assert "another pack has replaced its encode" in caplog.text
