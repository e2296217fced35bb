"""ComfyUI's official templates convert as its front end converts them, and take tune's edits.

CI takes a sample, and --thorough takes all.
"""

import pytest

from slipstream.harness.errors import HarnessError
from slipstream.harness.graphs.conversion import converted
from slipstream.harness.graphs.values import reseeded
from slipstream.harness.tune.ui_workflow import with_variant
from slipstream.harness.tune.variants import AUTO, MULTISTEP, Variant, applied, uncached
from support.page import ComfyPage
from support.templates import comparable, loadable_templates

SAMPLE = (
    "image_ideogram4_t2i",  # braces in a subgraph's own widget
    "video_wan21_scail2_character_replacement",  # such a widget feeds a plain socket
    "audio_stable_audio_3_medium",  # Custom Combo
    "3d_hunyuan3d_multiview_to_model",  # a bypassed node with no input of its output's type
    "utility_image_segment_sam3",  # a socket with a default
    "video_hunyuan_video_1.5_720p_i2v",  # a combo whose option has gained an input
    "template_ltx2_3_ic_lora_ingredients",
    "sdxl_simple_example",  # steps from a primitive node
    "flux1_dev_uso_reference_image_gen",  # nested subgraphs that feed nothing
    "image_ernie_image",
    "video_ltx2_3_t2v",  # manual sigmas
    "image_qwen_image_edit_2511",  # steps behind a switch
)
STEPS_FROM_JSON_TEXT = {"image_ideogram4_t2i", "image_ideogram4_t2i_int8"}
NO_NOISE = {"image_lotus_depth_v1_1"}


def edits(name, workflow, info):
    """Each variant's prompt, and the workflow with the same change."""
    plain = uncached(converted(workflow, info), info)
    if not any(node["inputs"].get("model") for node in plain.values()):
        return
    for variant in (Variant(AUTO, {"speedup": 3}), Variant(MULTISTEP, {"speedup": 2})):
        try:
            prompt = applied(plain, variant, info)
        except HarnessError as error:
            assert "no sampler" in str(error) or name in STEPS_FROM_JSON_TEXT
            return
        assert name in NO_NOISE or reseeded(prompt, 1) != prompt
        yield prompt, with_variant(workflow, variant, info)


@pytest.mark.parametrize("names", [SAMPLE, pytest.param(None, marks=pytest.mark.thorough)])
def test_templates(server, browser, names):
    info = server.client.object_info
    templates, different = loadable_templates(info), []
    with browser.new_context(viewport={"width": 400, "height": 300}) as context:
        comfy = ComfyPage(context.new_page(), server, vue_nodes=False, screenshots=None)
        for name in names or templates:
            workflow = templates[name]
            pairs = [(converted(workflow, info), workflow), *edits(name, workflow, info)]
            for index, (prompt, ui) in enumerate(pairs):
                comfy.load(ui)
                if comparable(comfy.prompt(), info) != comparable(prompt, info):
                    different.append((name, index))
    assert not different
