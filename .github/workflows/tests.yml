name: Tests

on:
  push:
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  pinned:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Root, since the cluster's test hosts are network namespaces.
      - run: sudo -E env "PATH=$PATH" bash .ci/run

  windows:
    runs-on: windows-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          path: Zoë's folder
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # These are the tests of `bootstrap.py test --wine`.
      - run: >-
          python harness/bootstrap.py test -q tests/unit tests/integration
          tests/parallel/test_mistakes.py tests/e2e/test_measure_fidelity.py::test_it_agrees_with_compare
        working-directory: Zoë's folder

  thorough:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # This is `bootstrap.py test --thorough`, with a browser and the cluster's tools installed.
      - run: sudo -E env "PATH=$PATH" bash .ci/run --thorough

  comfyui-master:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: git clone --depth 1 https://github.com/Comfy-Org/ComfyUI "$RUNNER_TEMP/ComfyUI"
      - run: pip install -r "$RUNNER_TEMP/ComfyUI/requirements.txt" -e ".[test]"
      - run: pytest -q --thorough --ignore=tests/cluster --comfyui="$RUNNER_TEMP/ComfyUI"
