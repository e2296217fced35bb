"""Both block caches on a tiny model of every family, through core's KSampler."""

import re
from functools import cache

import nodes
import pytest
import torch
from comfy_extras import nodes_flux

from slipstream.cache_backends.coefficients import POLYNOMIALS
from slipstream.harness.console import markdown_table
from slipstream.harness.host import PACK_ROOT
from slipstream.runtime.models.families.qwen_image import QwenImage21
from slipstream.runtime.models.generic import Generic
from slipstream.runtime.models.registry import FAMILIES, find_family
from slipstream.runtime.reporting import journal
from support import patches
from support.models import cache_dit, counting_blocks, flat, sample, teacache, timed
from support.workers.jobs import JOBS
from support.zoo import FLUX, ZOO, built, job_for, randomised, specimen_model

pytestmark = pytest.mark.older_comfyui
every_model = pytest.mark.parametrize("name", ZOO)
FORCED = {  # to skip steps 3 and 4 of 6
    teacache: {"start_percent": 0.5},
    cache_dit: {"threshold": 1.0, "warmup": 3, "max_continuous_cached_steps": 2},
}
TABLE = re.compile(r"(?<=<!-- support table -->\n).*?(?=\n<!-- end -->)", re.DOTALL)


def through_ksampler(model, steps, latent, positive, negative):
    journal.current_runs()
    with counting_blocks(model) as ran, torch.inference_mode():
        settings = (0, steps, 3.0, "euler", "simple", positive, negative, {"samples": latent})
        (result,) = nodes.KSampler().sample(model, *settings)
    return flat(result["samples"]), len(ran), next(iter(journal.current_runs()), None)


def assert_skips_restore(patched, job):
    patched, answers = patches.frozen_input(patched, changes=2)
    assert sample(patched, 6, **job).reused_steps == [3, 4]
    for answer in answers[3:]:
        torch.testing.assert_close(answer, answers[2], rtol=0, atol=1e-5)


@cache
def uncached(name, steps):
    return through_ksampler(specimen_model(name), steps, **job_for(name))


@every_model
def test_every_family(cached, name):
    model, job = specimen_model(name), job_for(name)
    plain, all_blocks, _ = uncached(name, 6)
    assert plain.isfinite().all()
    assert torch.equal(through_ksampler(cached(model, 0.0), 1, **job)[0], uncached(name, 1)[0])
    missing, _, run = through_ksampler(cached(model, 1e-9), 6, **job)
    assert torch.equal(missing, plain)
    assert "above_threshold" in {call["reason"] for step in run["steps"] for call in step["calls"]}
    skipping, blocks, run = through_ksampler(cached(model, **FORCED[cached]), 6, **job)
    assert blocks == run["blocks_run"] < run["blocks_total"] == all_blocks
    assert 0 < (skipping - plain).norm() < plain.norm()
    assert_skips_restore(cached(model, **FORCED[cached]), job)


@every_model
def test_spans_that_end_before_the_last_block(name):
    for first, last in ((1, 2), (2, 1)):
        patched = cache_dit(specimen_model(name), Fn=first, Bn=last, **FORCED[cache_dit])
        assert_skips_restore(patched, job_for(name))


@every_model
def test_bf16_and_timing(name):
    model, job = specimen_model(name, torch.bfloat16), job_for(name)
    plain, measured = sample(model, 2, **job), sample(timed(model), 2, **job)
    assert measured.equals(plain)
    is_generic = isinstance(find_family(model.model), Generic)
    assert measured.run["blocks_run"] == (None if is_generic else plain.blocks)
    assert sample(teacache(model), 5, **job).reused_steps


@pytest.mark.parametrize("polynomial", [name for name in POLYNOMIALS if "wan" not in name])
def test_every_polynomial_runs_on_its_family(polynomial):
    wanted = POLYNOMIALS[polynomial]
    name = next(n for n in ZOO if n.startswith(wanted.family))
    result = sample(teacache(specimen_model(name), model_type=polynomial), 3, **job_for(name))
    assert result.run["cache"]["signal"] == wanted.signal
    assert len(result.calls) == 3


def test_chroma_with_blocks_left_out(cached, monkeypatch):
    model = specimen_model("Chroma")
    monkeypatch.setattr(model.model.diffusion_model, "skip_mmdit", [0])
    monkeypatch.setattr(model.model.diffusion_model, "skip_dit", [1])
    result = sample(cached(model), **job_for("Chroma"))
    assert result.blocks == result.run["blocks_run"] < result.run["blocks_total"] == 12


@pytest.mark.parametrize("calibrator", [None, "none", "taylorseer"])
def test_flux_kv_cache_drops_the_reference_tokens_after_the_first_call(calibrator):
    if not hasattr(nodes_flux, "FluxKVCache"):
        pytest.skip("this ComfyUI has no FluxKVCache")
    model, job = nodes_flux.FluxKVCache.execute(specimen_model("FLUX.2"))[0], job_for("FLUX.2")
    patched = (
        cache_dit(model, 1.0, warmup=0, calibrator=calibrator) if calibrator else teacache(model)
    )
    result = sample(patched, 8, **job)
    assert result.reused_steps[0] >= 2
    assert result.error(sample(model, 8, **job)) < 0.3


def polynomials_of(family):
    names = [name for name, polynomial in POLYNOMIALS.items() if polynomial.family == family.name]
    if len(names) > 2:
        return f"{names[0]} and {len(names) - 1} more"
    return ", ".join(names) or "none"


def support_table():
    rows = []
    for name in ZOO:
        family = find_family(specimen_model(name).model)
        rows.append(
            [
                name,
                "generic path" if isinstance(family, Generic) else "yes",
                family.default_signal.value.replace("_", " "),
                polynomials_of(family),
                "; ".join(job.what for job in JOBS if job.model == name) or "no",
            ]
        )
    header = ["Model", "Block caches", "TeaCache's own signal", "Polynomials", "In workers, with"]
    return markdown_table(header, rows)


def test_the_docs_support_table(pytestconfig):
    path, table = PACK_ROOT / "docs" / "models.md", support_table()
    if pytestconfig.getoption("--write-docs"):
        path.write_text(TABLE.sub(table, path.read_text(encoding="utf-8")), encoding="utf-8")
    assert TABLE.search(path.read_text(encoding="utf-8"))[0] == table, "run with --write-docs"


def test_the_list_has_every_class_of_every_family():
    networks = [specimen_model(name).model.diffusion_model for name in ZOO]
    families = set(FAMILIES) - {QwenImage21}  # which no pinned ComfyUI has
    assert {type(find_family(specimen_model(name).model)) for name in ZOO} == {*families, Generic}
    declared = {path.rsplit(".", 1)[1] for family in families for path in family.classes}
    assert declared <= {type(network).__name__ for network in networks}


def test_qwen_image_21_on_a_look_alike(cached):
    """No pinned ComfyUI has it, so FLUX's single blocks stand in under its names."""
    model = randomised(built("Flux", FLUX | {"depth": 0, "depth_single_blocks": 4}))
    network = model.model.diffusion_model
    place = {"__module__": "comfy.ldm.qwen_image21.model"}
    network.__class__ = type("QwenImage21Transformer2DModel", (type(network),), place)
    vars(network)["transformer_blocks"] = network.single_blocks
    assert isinstance(find_family(model.model), QwenImage21)
    result = sample(cached(model, **FORCED[cached]))
    assert result.reused_steps == [3, 4]
    assert "turns off its own cache of the prompt" in result.message
    assert sample(timed(model)).run["blocks_run"] is None  # timing alone adds no hooks
