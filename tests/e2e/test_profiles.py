"""Profiles through a server's queue, and their fidelity targets."""

import json

import pytest

from slipstream.harness.benchmarks.fidelity.cells import measure, sampled
from slipstream.harness.benchmarks.fidelity.profiles import learned_profile
from slipstream.harness.benchmarks.fidelity.subjects import Setting, subject
from slipstream.harness.runner import run_prompt
from support.graphs import report_of
from support.models import auto_cache

SEED = 7  # no constant was chosen on it
SMALL = ("KSampler.steps=8", "EmptySD3LatentImage.batch_size=1")


def test_the_two_templates_and_a_file_that_changes(server, example, tmp_path):
    def apply():
        prompt = example("flux_profile_apply", *SMALL, "SlipstreamAutoCache.profile=e2e")
        runs = report_of(server.client.execute(prompt, 60))["runs"]
        return [f"{run['calls_reused']} reused. {run['cache']['message']}" for run in runs]

    assert "there is no e2e.json" in apply()[0]
    assert apply() == []
    for seed in (1, 2):
        settings = ("SlipstreamLearnProfile.name=e2e", f"KSampler.seed={seed}")
        folder = tmp_path / str(seed)
        run_prompt(server.client, example("flux_profile_learn", *SMALL, *settings), folder)
        on_server = server.folder / "models" / "slipstream" / "e2e.json"
        assert (folder / "profiles" / "e2e.json").read_bytes() == on_server.read_bytes()
        apply()  # after the other graph, which emptied ComfyUI's cache
        assert apply() == []
    content = json.loads(on_server.read_bytes())
    content["entries"][0]["pictures"] = 3
    on_server.write_text(json.dumps(content))
    (said,) = apply()  # The default policy would skip 2.
    assert "learned from 3 pictures" in said and int(said.split()[0]) >= 4


def test_the_route_gives_nothing_but_profiles(server):
    (server.folder / "models" / "slipstream").mkdir(parents=True, exist_ok=True)
    (server.folder / "models" / "slipstream" / "notes.json").write_text('{"a": "private"}')
    for name, status in (("../../paths", 400), ("notes", 400), ("", 400), ("missing", 404)):
        response = server.client.request("GET", "/slipstream/profile", params={"name": name})
        assert (response.status_code, "private" in response.text) == (status, False)


@pytest.mark.usefixtures("pretrained")
@pytest.mark.parametrize(
    ("model", "sampler", "steps", "targets"),
    [
        pytest.param(
            "cifar10-flow", "euler", 28, {3: 45, 4: 38, 5.6: 32}, marks=pytest.mark.thorough
        ),
        ("cifar10-flow", "euler", 8, {2: 37}),
        pytest.param("cifar10-flow", "res_multistep", 20, {2: 44}, marks=pytest.mark.thorough),
        pytest.param(
            "cifar10-flow",
            "res_multistep",
            8,
            {2: 33},
            marks=[
                pytest.mark.thorough,
                pytest.mark.xfail(strict=True, reason="it reaches 31.8 dB"),
            ],
        ),
        ("demo-flux", "euler", 28, {4: 43}),
    ],
)
def test_the_targets(model, sampler, steps, targets):
    setting, job = Setting(model, "simple", sampler, steps, SEED), subject(model)
    plain = sampled(setting, job.model)
    with learned_profile(setting, job) as name:
        for speedup, least in targets.items():
            score = sampled(setting, auto_cache(job.model, speedup, name)).against(plain)
            assert score.work_ratio >= speedup - 1e-9
            assert score.psnr >= least


@pytest.mark.parametrize(
    ("setting", "least"),
    [
        (Setting("demo-wan", "simple", "euler", 30, SEED), 3),
        pytest.param(
            Setting("mixture-b-eps", "simple", "heun", 24, 12),
            -1,
            marks=pytest.mark.xfail(
                strict=True, reason="the default policy is 4 dB ahead, and no paired trial shows it"
            ),
        ),
    ],
    ids=str,
)
def test_its_margin_over_the_default_policy(setting, least):
    (cell,) = measure(setting, [4], False, learn=True)
    assert cell.profile.work_ratio >= 4
    assert cell.profile_margin >= least
    assert cell.profile_margin != 0  # That would be the default policy again.
