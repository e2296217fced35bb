from itertools import count

import pytest
from playwright.sync_api import expect

from support.graphs import ui_on_demo_models
from support.page import ComfyPage

seeds = count(1000)
expect.set_options(timeout=15_000)


@pytest.fixture(scope="session", params=[False, True], ids=["classic", "nodes2"])
def opened(request, browser, server, pytestconfig):
    with browser.new_context(
        viewport={"width": 1500, "height": 900}, reduced_motion="reduce"
    ) as context:
        yield ComfyPage(
            context.new_page(), server, request.param, pytestconfig.getoption("--screenshots")
        )


@pytest.fixture
def comfy(opened, request):
    is_repeat = opened.vue_nodes and request.node.get_closest_marker("classic_is_enough")
    if is_repeat and not request.config.getoption("--thorough"):
        pytest.skip("runs under Nodes 2.0 with --thorough")
    yield opened
    opened.close_tab()
    errors, opened.errors[:] = list(opened.errors), []
    assert errors == []


@pytest.fixture
def demo(example):
    def load(name, steps=10):
        workflow, seed = ui_on_demo_models(name, example(name)), next(seeds)
        for node in workflow["nodes"]:
            if node["type"] == "KSampler":
                node["widgets_values"][:3] = [seed, "fixed", steps]
        return workflow | {"id": f"00000000-0000-4000-8000-{seed:012}"}

    return load
