"""Speed Up's files: whose they are, what is dropped, and what damage does."""

import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import comfy.sd
import gguf
import pytest
import torch
from comfy_extras.nodes_model_merging import ModelMergeSimple

from slipstream.cache_backends.deciding import learned
from slipstream.harness.benchmarks.fidelity.subjects import subject
from slipstream.harness.demo import architectures
from slipstream.runtime.methods.stores import files, model_files
from slipstream.runtime.methods.stores.identity import are_alike, weights_of
from slipstream.runtime.methods.stores.model_files import ModelFile
from slipstream.runtime.options import CARRIED, PINNED
from support import patches
from support.graphs import SAMPLES
from support.models import auto_cache, fresh_model, learn, learning, sample, shared_model
from support.speed_up import STEPS, cost, packed, queues, report, sped_up, stored, unpacked


def other_weights(number):
    return tuple((patches.seeded(256, seed=number) * 20).int().tolist())


@pytest.mark.devices("cpu", "cuda")
def test_a_model_is_known_by_its_weights_and_not_by_its_file(settled, tmp_path):
    torch.manual_seed(0)
    network = architectures.flux(double=2, single=2)
    architectures.save(network, tmp_path / "renamed.safetensors", torch.float8_e4m3fn)
    twin = comfy.sd.load_diffusion_model(str(tmp_path / "renamed.safetensors"))
    assert report(sped_up(twin))["checked_pictures"] > 1
    assert report(sped_up(other := fresh_model("flux", seed=1)))["checked_pictures"] == 1
    with_lora = patches.lora(fresh_model("flux"), 30)
    before = weights_of(with_lora)
    sample(with_lora, 1)
    assert weights_of(with_lora) == before and not are_alike(before, weights_of(other))


@pytest.mark.parametrize(("ratio", "like"), [(1.0, [0]), (0.95, [0]), (0.5, []), (0.0, [1])])
def test_a_merge_counts_as_what_it_is_made_of(ratio, like):
    both = shared_model("flux"), shared_model("flux", seed=1)
    merged = weights_of(ModelMergeSimple().merge(*both, ratio)[0])
    assert [i for i, each in enumerate(both) if are_alike(weights_of(each), merged)] == like


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "BF16"])
def test_a_gguf_quantisation_is_the_same_model(kind):
    class Packed(torch.Tensor):
        """As ComfyUI-GGUF's tensors, it holds the file's bytes and names their type."""

        tensor_type = gguf.GGMLQuantizationType[kind]

    model = fresh_model("flux")
    before = weights_of(model)
    for layer in model.model.diffusion_model.modules():
        if isinstance(layer, torch.nn.Linear):
            data = torch.from_numpy(
                gguf.quantize(layer.weight.detach().numpy(), Packed.tensor_type)
            )
            layer.weight = torch.nn.Parameter(data.as_subclass(Packed), requires_grad=False)
    assert are_alike(weights_of(model), before)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("is_module", [True, False])
def test_a_model_with_no_torch_parameters_is_sped_up(is_module):
    class Engine(torch.nn.Module if is_module else object):
        dtype = torch.float32

        def __call__(self, *args, **kwargs):
            return network(*args, **kwargs)

    model = fresh_model("flux")
    network = model.model._modules.pop("diffusion_model")
    model.model.diffusion_model = Engine()
    plain = sample(model, STEPS)
    learn(model, STEPS)
    for patched in (sped_up(model), auto_cache(model), auto_cache(model, 2, "p")):
        fast = sample(patched, STEPS)
        assert fast.reused_steps and fast.error(plain) < 0.05 and "Warning" not in fast.message
    assert not are_alike((0,) * 256, weights_of(model))


def test_what_was_used_least_recently_is_dropped(settled, monkeypatch):
    monkeypatch.setattr(learned, "MOST_PICTURES", 2)
    first = sample(sped_up(settled), STEPS)
    for seed in range(1, 4):
        report(sped_up(settled), seed=seed)
        assert "repeats an earlier picture" in report(sped_up(settled))["message"]
    assert len(stored(settled).pictures) == 2 and sample(sped_up(settled), STEPS).equals(first)


def with_picture(name, is_tile=False):
    def change(stored):
        last = stored.pictures[0]
        known_by = last.fingerprint.model_copy(update={"exact": str(name)})
        new = last.model_copy(update={"fingerprint": known_by, "is_tile": is_tile})
        return stored.with_pictures([new])

    return change


def test_tiles_push_out_no_picture(settled, monkeypatch):
    monkeypatch.setattr(learned, "MOST_PICTURES", 5)
    now = before = stored(settled)
    for number in range(20):
        now = with_picture(number, is_tile=True)(now)
    assert set(before.pictures) < set(now.pictures) and len(now.pictures) == 10


def test_two_writers_lose_nothing(settled):
    weights = weights_of(settled)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: ModelFile(weights).update(with_picture(name)), range(12)))
    assert len(stored(settled).pictures) == 5 + 12


def test_a_save_after_a_failed_one_keeps_what_another_server_wrote(settled, profiles, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    (path,), file = profiles.glob("speed_up/*.json"), ModelFile(weights_of(settled))
    theirs = with_picture("theirs")(file.stored).model_dump_json()
    with monkeypatch.context() as patched:
        patched.setattr(files, "replace_file", full)
        file.update(with_picture("unsaved"))
    path.write_text(theirs)
    file.update(with_picture("saved"))
    names = {each["fingerprint"]["exact"] for each in json.loads(path.read_bytes())["pictures"]}
    assert {"theirs", "unsaved", "saved"} < names


def test_a_long_run_reserves_no_more_than_a_short_one():
    model = sped_up(shared_model("flux"), 40)
    assert report(model, 160)["memory"] == report(model, 4)["memory"]


def test_it_deletes_only_its_own_files_that_it_understands(settled, profiles, monkeypatch):
    (own,) = (folder := profiles / "speed_up").glob("*.json")
    newer = own.read_text().replace('"version":3', '"version":4')
    others = {"notes.json": "{}", "my copy.json": own.read_text(), f"{'0' * 16}.json": newer}
    for name, text in others.items():
        (folder / name).write_text(text)
        os.utime(folder / name, (0, 0))
    model_files.forget(weights_of(settled))
    assert not stored(settled).scores
    monkeypatch.setattr(model_files, "MOST_MODELS", 2)
    os.utime(own, (1, 1))
    for number in (1, 2):
        ModelFile(other_weights(number)).update(lambda each: each)
    assert not own.exists() and len(list(folder.glob("*.json"))) == 2 + len(others)
    assert all((folder / name).read_text() == text for name, text in others.items())


@pytest.mark.parametrize("is_newer", [False, True])
def test_a_file_that_cannot_be_read_is_named_once_and_learning_goes_on(settled, profiles, is_newer):
    (path,) = profiles.glob("speed_up/*.json")
    text = path.read_text()
    path.write_text(
        text := text.replace('"version":3', '"version":4') if is_newer else text[: len(text) // 2]
    )
    first, *_, last = queues(sped_up(settled), 3)
    assert f"{path.name} cannot be read" in first["message"] and first["warning"]
    assert (path if is_newer else path.with_suffix(".damaged")).read_text() == text
    assert cost(last) < 0.6 and not last["warning"]


def test_what_cannot_be_written_is_kept_in_memory(profiles):
    profiles.write_text("No folder can be made here, even by root.")
    model = shared_model("flux")
    first, *_, last = queues(sped_up(model), 3)
    assert "cannot be written" in first["message"] and cost(last) < 0.6
    assert learn(model, 8).run["learning"]["pictures"] == 2
    assert "learned from 2 pictures" in sample(auto_cache(model, 2, "p"), 8).message


ODD = (None, [], [99], [0] * 256, {}, "", "x", True, 0, -1, 1, 2, 99, 10**20, 1e29, -1e29, 1e-300)


def damaged(content, generator):
    """Changes one field at any depth. A list counts as two fields, however long it is."""
    places = []

    def visit(holder):
        keys = holder if isinstance(holder, dict) else {0, generator.randrange(len(holder))}
        for key in keys:
            places.append((holder, key))
            if holder[key] and isinstance(holder[key], dict | list):
                visit(holder[key])

    visit(content := json.loads(json.dumps(content)))
    holder, key = generator.choice(places)
    holder[key] = generator.choice(ODD)
    return content


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("form", ["speed_up", "profile", "plan"])
@pytest.mark.slow
def test_any_changed_field_works_or_is_named_before_sampling(profiles, thorough, form, version):
    demo, generator = subject("demo-flux"), random.Random(version)
    job = {"latent": torch.zeros(1, 16, 4, 4), "positive": demo.with_prompt(0).conditioning()}
    name = "profile_v1_with_trials" if (form, version) == ("profile", 1) else f"{form}_v{version}"
    text = next(SAMPLES.glob(f"{name}.*")).read_text()
    whole, calls = unpacked(text) if form == "plan" else json.loads(text), []

    def counted(executor, *args, **kwargs):
        calls.append(1)
        return executor(*args, **kwargs)

    model = patches.wrapped(demo.model, counted)
    for case in range(600 if thorough else 25):
        content, plan = damaged(whole, generator), ""
        shutil.rmtree(profiles, ignore_errors=True)
        (profiles / "speed_up").mkdir(parents=True)
        if form == "plan":
            plan = packed(content, (PINNED, CARRIED)[case % 2])
        else:
            path = profiles / ("p.json" if form == "profile" else f"speed_up/{'0' * 16}.json")
            path.write_text(json.dumps(content))
        calls.clear()
        try:
            if form == "profile":
                sample(auto_cache(model, 3, "p") if case % 4 else learning(model), 16, **job)
            else:
                sample(sped_up(model, 25, plan), 16, **job)
        except ValueError as error:
            assert form != "speed_up" and not calls
            assert str(error).startswith(("Speed Up", "models/slipstream/p.json")), error


@pytest.mark.parametrize(
    "change",
    [{"changes": [99]}, {"roughness": []}, {"roots": "huge"}],
    ids=lambda change: next(iter(change)),
)
def test_values_that_no_run_can_have_left_are_refused(profiles, change):
    content = json.loads((SAMPLES / "profile_v2.json").read_bytes())
    entry = content["entries"][0]
    entry |= (
        {"roots": [[*root[:5], 1e29, *root[6:]] for root in entry["roots"]]}
        if "roots" in change
        else change
    )
    profiles.mkdir()
    (profiles / "p.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=r"p\.json is not a profile"):
        auto_cache(shared_model("flux"), 2, "p")
