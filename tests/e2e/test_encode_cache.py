"""The multi-reference example on a real server."""

import pytest

from slipstream.harness.errors import WorkflowFailed
from support.graphs import node_id, report_of

SMALL = ("KSampler.steps=2", "EmptySD3LatentImage.batch_size=1")


def test_a_changed_picture_or_prompt_encodes_only_what_is_new(server, example):
    def counts(pictures, *overrides):
        names = (f"Picture {i}.image=server test {name}" for i, name in enumerate(pictures, 1))
        prompt = example("qwen_edit_encode_cache", *SMALL, *names, *overrides)
        tallies = report_of(server.client.execute(prompt, 120))["encode_caches"]
        return [(t["hits"], t["misses"]) for t in tallies if t["encoder"] == "vae"]

    assert counts("ABC") == [(3, 3)]  # the negative prompt takes the same pictures
    assert counts("ABD") == [(5, 1)]
    assert counts("ABD", "Prompt.prompt=a blue box") == [(3, 0)]
    assert counts("DAB") == [(6, 0)]
    assert counts("DAB") == []  # ComfyUI reused the nodes, and no old number comes back


def test_an_output_without_its_input_is_a_clear_error(server, example):
    prompt = example("qwen_edit_encode_cache", *SMALL)
    del prompt[node_id(prompt, "SlipstreamEncodeCache")]["inputs"]["vae"]
    with pytest.raises(WorkflowFailed, match="Connect its vae input"):
        server.client.execute(prompt, 120)
