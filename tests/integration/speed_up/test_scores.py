"""A score counts only if what was decoded could have shown the error."""

from types import SimpleNamespace

import comfy.model_management
import comfy.samplers
import pytest
import torch

from slipstream.harness.benchmarks.fidelity.subjects import subject
from slipstream.harness.demo.sampling import random_text
from slipstream.harness.demo.standins.loaders import Autoencoder
from slipstream.nodes.learn_profile import LearnProfile
from slipstream.nodes.measure_fidelity import MeasureFidelity
from slipstream.runtime.methods.stores import model_files, profile_files
from slipstream.runtime.methods.stores.identity import weights_of
from slipstream.runtime.reporting import journal
from support import patches
from support.models import auto_cache, empty_latent, learning, sample, shared_model, teacache
from support.speed_up import STEPS, VAE, decibels, queues, report, sped_up, stored
from support.zoo import job_for, specimen_model

pytestmark = pytest.mark.older_comfyui


def measured(model, vae):
    return sample(MeasureFidelity.execute(auto_cache(model, 3), vae)[0], STEPS).run["fidelity"]


@pytest.mark.parametrize("free", [slice(5, 7), slice(0, 1)], ids=["the end", "the start"])
def test_frames_that_a_mask_keeps_are_not_what_is_scored(free):
    model, vae = shared_model("wan"), Autoencoder("wan")
    mask = torch.zeros(1, 1, 7, 8, 8)
    mask[:, :, free] = 1
    job = {"latent": patches.seeded(1, 16, 7, 8, 8), "noise_mask": mask}
    report(sped_up(model, 40, vae=vae), 12, **job)
    (score,) = stored(model).scores
    sides = [sample(m, 12, **job) for m in (model, auto_cache(model, 12 / score.evaluations))]
    for side in sides:
        side.latent = side.latent[:, :, free]
    assert score.evaluations >= 6 and not score.on_latent
    assert score.decibels[0] == pytest.approx(decibels(*sides, vae), abs=2.5)


def test_a_mask_does_not_inflate_a_score():
    model, mask = shared_model("flux"), torch.zeros(1, 1, 24, 24)
    mask[..., :8, :8] = 1
    job = {"latent": empty_latent(model, side=24), "noise_mask": mask}
    report(sped_up(model, 40), 12, **job)
    (score,) = stored(model).scores
    sides = [sample(m, 12, **job) for m in (model, auto_cache(model, 12 / score.evaluations))]
    for side in sides:
        side.latent = side.latent[..., :8, :8]
    assert score.decibels[0] == pytest.approx(decibels(*sides), abs=0.5)


def test_opaque_alpha_adds_nothing_and_alpha_that_differs_counts():
    def with_alpha(alpha):
        return SimpleNamespace(decode=lambda x: torch.cat([p := VAE.decode(x), alpha(p)], -1))

    model, opaque = shared_model("flux"), with_alpha(lambda p: torch.ones_like(p[..., :1]))
    assert measured(model, opaque)["psnr"] == measured(model, VAE)["psnr"]
    assert measured(model, with_alpha(lambda p: p[..., :1] * 50 % 1))["psnr"] < 20
    checks = []
    for vae in (VAE, opaque):
        checks.append(report(sped_up(model, vae=vae))["check"])
        model_files.forget(weights_of(model))
    assert checks[0] == checks[1] is not None


def test_only_the_pictures_that_leave_a_score_are_decoded():
    def decode(latent):
        decoded.append(len(latent))
        return VAE.decode(latent)

    model, decoded = shared_model("flux"), []
    report(sped_up(model, vae=SimpleNamespace(decode=decode)), latent=torch.zeros(8, 16, 8, 8))
    assert decoded == [4, 4] and len(stored(model).scores[0].decibels) == 4


def test_an_empty_mask_teaches_nothing():
    found = report(sped_up(shared_model("flux")), noise_mask=torch.zeros(1, 1, 8, 8))
    assert "learned nothing, because the mask" in found["message"]
    assert not stored(shared_model("flux")).scores


BLIND = {
    "gives NaN": lambda x: VAE.decode(x) * torch.nan,
    "is all one colour": lambda x: VAE.decode(x) * 0,
    "one picture for different latents": lambda x: patches.seeded(1, 8, 8, 3),
    "gives no picture": lambda x: x.flatten(2).mT,
    "the vae failed": lambda x: x.view(7, -1),
}


@pytest.mark.parametrize("cause", BLIND)
def test_where_no_picture_can_be_scored_each_node_judges_the_latent_and_says_so(cause):
    model, vae = subject("demo-flux").model, SimpleNamespace(decode=BLIND[cause])
    job = {"latent": torch.zeros(1, 16, 6, 6)}
    first = report(sped_up(model, vae=vae), 8, **job)
    learned = sample(LearnProfile.execute(model, "p", vae)[0], 8, **job).run["learning"]
    for each in (first, learned):
        assert "It judged the latent, because" in each["message"] and cause in each["message"]
    for score in (*stored(model).scores, *profile_files.read("p").scores):
        assert score.on_latent and (score.evaluations > 4 or score.decibels[0] < 50)
    found = sample(MeasureFidelity.execute(auto_cache(model, 3), vae)[0], 18, **job).run["fidelity"]
    assert found["measured_on"] == "preview" and cause in found["message"] and found["psnr"]


def test_one_queue_with_a_broken_vae_spoils_no_later_one(settled):
    def decode(latent):
        return VAE.decode(latent) * factor

    model, factor = sped_up(settled, vae=SimpleNamespace(decode=decode)), 1
    before = queues(model, 1, first_seed=0)[-1]["expected"]
    factor = torch.nan
    measured = MeasureFidelity.execute(model, VAE)[0]  # So the picture is scored.
    assert "NaN" in report(measured, positive=random_text(9))["message"]
    assert report(model)["expected"][-1]["psnr"] == pytest.approx(before[-1]["psnr"], abs=1)


def test_a_vae_that_draws_noise_gives_both_sides_the_same_and_leaves_the_random_state():
    def noisy(latent):
        states.append(torch.get_rng_state())
        return VAE.decode(latent + 0.05 * torch.randn_like(latent))

    model, vae, states = shared_model("flux"), SimpleNamespace(decode=noisy), []
    assert measured(model, vae)["psnr"] == pytest.approx(measured(model, VAE)["psnr"], abs=0.5)
    states.clear()
    report(sped_up(model, vae=vae))
    assert len(states) == 2 and all(each.equal(torch.get_rng_state()) for each in states)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, torch.AcceleratorError])
def test_scoring_fits_where_only_tiles_do(error):
    if error is torch.AcceleratorError and not hasattr(comfy.model_management, "is_oom"):
        pytest.skip("this ComfyUI does not know that error")

    def cramped(latent):
        if latent[0, 0].numel() > 16:
            raise error("CUDA error: out of memory")
        return VAE.decode(latent)

    model, vae = shared_model("flux"), SimpleNamespace(decode=cramped)
    assert measured(model, vae)["psnr"] == pytest.approx(measured(model, VAE)["psnr"], abs=0.01)
    assert not report(sped_up(model, vae=vae))["warning"] and not stored(model).scores[0].on_latent


def test_sound_is_held_to_it_and_few_frames_are_decoded():
    model, job, frames = specimen_model("LTX-2"), job_for("LTX-2"), []
    video, audio = job["latent"].unbind()
    job["latent"] = type(job["latent"])((video[:, :, :1].repeat(1, 1, 7, 1, 1), audio))

    def decode(latent):
        frames.append(latent.shape[2])
        return patches.seeded(1, 3, 8, 8, 3) + 1e-3 * latent.mean()  # The video is all but perfect.

    report(sped_up(model, vae=SimpleNamespace(decode=decode)), 8, **job)
    (score,) = stored(model).scores
    assert set(frames) == {3} and score.decibels[0] < 60


@pytest.mark.parametrize("node", [sped_up, learning, auto_cache, teacache])
def test_a_guider_that_calls_predict_noise_itself_is_named_as_the_cause(node):
    class Direct(comfy.samplers.CFGGuider):
        def __call__(self, *args, **kwargs):
            return self.predict_noise(*args, **kwargs)

    model = shared_model("flux")
    guider, latent = Direct(node(model)), empty_latent(model)
    guider.set_conds(random_text(1), random_text(2))
    sampler, sigmas = comfy.samplers.sampler_object("euler"), torch.linspace(1, 0, STEPS + 1)
    with torch.inference_mode():
        guider.sample(patches.seeded(*latent.shape), latent, sampler, sigmas, disable_pbar=True)
    run = journal.current_runs()[-1]
    message = (run.get("learning") or run["cache"])["message"]
    assert "without ComfyUI's prediction wrappers" in message and "less work" not in message
