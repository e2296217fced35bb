import json
import os
import shutil
from contextlib import suppress
from dataclasses import replace

import pytest

from slipstream.harness.cli import run_command
from slipstream.harness.demo.swap import DEMO_SERVER, on_demo_models, with_pretrained_weights
from slipstream.harness.errors import HarnessError
from slipstream.harness.graphs.edits import overridden
from slipstream.harness.host import PACK_ROOT
from slipstream.harness.server import running_server
from slipstream.harness.workflow import read_workflow, to_prompt
from support.graphs import small_batches


@pytest.fixture(scope="session")
def server(pytestconfig):
    front_end = pytestconfig.getoption("--front-end")
    # By default ComfyUI drops its results while under a tenth of the RAM is free, as other tests
    # can cause. Tests of what it reuses would then fail.
    arguments = ("--cache-ram", "0.01", *(("--front-end-root", front_end) if front_end else ()))
    packs = (*DEMO_SERVER.packs, PACK_ROOT / "tests" / "support" / "look_alikes")
    options = replace(DEMO_SERVER, cpu=True, arguments=arguments, packs=packs)
    with suppress(HarnessError):  # the tests that need them ask for `pretrained`
        options = with_pretrained_weights(options)
    with running_server(pytestconfig.host, options) as server:
        yield server


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    names = (os.environ.get("SLIPSTREAM_BROWSER", ""), "chromium", "google-chrome", "chrome")
    executable = next(filter(None, map(shutil.which, names)), None)
    quiet = ["--disable-gpu", "--disable-quic"]
    with sync_playwright() as playwright:
        executable = executable or playwright.chromium.executable_path
        if not os.path.exists(executable):
            missing = pytest.fail if os.environ.get("CI") else pytest.skip
            missing("needs Chromium: on PATH, in SLIPSTREAM_BROWSER, or from `playwright install`")
        with playwright.chromium.launch(executable_path=executable, args=quiet) as browser:
            yield browser


@pytest.fixture(scope="session")
def example(server):
    """An example workflow as a prompt on the demo models, with overrides."""

    def load(name, *overrides):
        info = server.client.object_info
        workflow = read_workflow(PACK_ROOT / "workflows" / f"{name}.json")
        with small_batches():
            return overridden(on_demo_models(to_prompt(workflow, info)), overrides, info)

    return load


@pytest.fixture
def run_json(server, capsys, tmp_path, monkeypatch):
    """`slipstream run --json` against the shared server: its exit code and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(workflow, *flags):
        with small_batches():
            code = run_command(
                ["run", str(workflow), "--url", server.client.url, "--json", *map(str, flags)]
            )
        return code, json.loads(capsys.readouterr().out)

    return run
