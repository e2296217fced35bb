"""The ways of installing the pack, each from a repository that holds this checkout's files."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from environments import install_matrix
from slipstream.harness.demo.swap import MODELS
from slipstream.harness.host import PACK_ROOT, Host
from slipstream.harness.server import ServerOptions, running_server
from support.graphs import WORKFLOWS, offline_comfy_cli

NOT_BORROWED = (
    *("__editable__", "__pycache__", "comfyui_slipstream", "cache_dit", "cachetools", "xxhash"),
    *("diffusers", "transformers", "tokenizers", "huggingface_hub", "kernels", "hf_xet"),
)


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "ComfyUI-Slipstream"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=PACK_ROOT).splitlines():
        if (PACK_ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PACK_ROOT / name, folder / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture
def comfyui(pytestconfig, tmp_path):
    ignore = shutil.ignore_patterns(".git", ".venv", "venv", "*.safetensors", "custom_nodes")
    folder = shutil.copytree(pytestconfig.host.root, tmp_path / "My ComfyUI", ignore=ignore)
    (folder / "custom_nodes").mkdir()
    return folder


@pytest.fixture
def scripts(tmp_path):
    """A new environment that borrows our libraries, but not our editable Slipstream."""
    venv.create(tmp_path / "env", symlinks=os.name != "nt")
    packages = next((tmp_path / "env").rglob("site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin")


def assert_serves_the_pack(comfyui, python, name):
    with running_server(Host(comfyui, python, pinned=False), ServerOptions(cpu=True)) as server:
        assert not any((server.folder / "packs").iterdir()), "the harness added its own copy"
        assert (
            server.client.object_info["SlipstreamCacheDiT"]["python_module"]
            == f"custom_nodes.{name}"
        )
        titles = server.client.get("/workflow_templates")[name]
        served = [server.client.get(f"/workflow_templates/{name}/{t}.json")["id"] for t in titles]
        ids = {p.stem: json.loads(p.read_bytes())["id"] for p in WORKFLOWS.glob("*.json")}
        assert sorted(served) == sorted(ids.values())
        by_file_name = server.client.get(f"/api/workflow_templates/{name}/flux_teacache.json")
        assert by_file_name["id"] == ids["flux_teacache"]
        assert server.client.request("GET", f"/extensions/{name}/docs/SlipstreamCacheDiT.md").ok


def test_git_clone_into_custom_nodes(repository, comfyui, pytestconfig):
    run("git", "clone", repository, cwd=comfyui / "custom_nodes")
    assert_serves_the_pack(comfyui, pytestconfig.host.python, repository.name)


def test_no_way_of_installing_harms_an_old_environment(pytestconfig, tmp_path, thorough):
    """It links to our own torch and other libraries, to spare their download."""
    venv.create(tmp_path / "env", symlinks=os.name != "nt")
    python = tmp_path / "env" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    packages = next((tmp_path / "env").rglob("site-packages"))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.lower().startswith(NOT_BORROWED):
            (packages / path.name).symlink_to(path, path.is_dir())
    run(python, "-m", "pip", "install", "--no-compile", *install_matrix.OLD_LIBRARIES)
    # Workers take long to start, and no stage installs a library that they need.
    without_workers = () if thorough else ("line by line", "README")
    found = install_matrix.check_installs(python, pytestconfig.host.root, tmp_path, without_workers)
    assert "cachetools>=5.3, and it is not installed" in found["nothing"]["Per-Image Encode Cache"]
    assert found["line by line"]["Per-Image Encode Cache"] == "works"
    assert "transformers==4.57.3" in found["line by line"]["Apply Cache-DiT"]
    assert found["README"]["Apply Cache-DiT"] == "works"
    assert found["nothing"]["Sequence-Parallel Loader"] == "works"
    assert set(found["messages"].values()) == {"works"}


@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.thorough)])
def test_an_installed_command_links_the_pack_and_runs_a_workflow(
    repository, comfyui, scripts, tmp_path, route
):
    source = f"git+{repository.as_uri()}"
    if route == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, repository)
        source = next(tmp_path.glob("*.whl"))
        code = {
            f"slipstream/{p.relative_to(repository).as_posix()}" for p in repository.rglob("*.py")
        }
        wanted = {name for name in code if name.split("/")[1] not in ("tests", "build")}
        assert {
            name for name in zipfile.ZipFile(source).namelist() if name.endswith(".py")
        } == wanted
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    outside = {"cwd": tmp_path, "env": environment}
    run(
        scripts / "python",
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--ignore-installed",
        source,
        **outside,
    )
    run(scripts / "slipstream", "link", comfyui, **outside)
    assert (comfyui / "custom_nodes" / "slipstream").resolve().is_relative_to(tmp_path / "env")
    assert "already" in run(scripts / "slipstream", "link", comfyui, **outside)
    if route == "wheel":
        assert_serves_the_pack(comfyui, scripts / "python", "slipstream")
    flags = ["--comfyui", comfyui, "--cpu", "--demo-models", "--output", "run"]
    flags += ["--set", "KSampler.steps=16", "--set", "EmptySD3LatentImage.batch_size=1"]
    workflow = comfyui / "custom_nodes" / "slipstream" / "workflows" / "flux_speed_up.json"
    run(scripts / "slipstream", "check", workflow, *flags, "--require-skips", **outside)
    models = comfyui / "custom_nodes" / "slipstream" / MODELS.relative_to(PACK_ROOT)
    assert sorted(os.listdir(models)) == sorted(os.listdir(MODELS))


def test_the_registry_s_pack_has_only_what_users_run(repository, comfyui, tmp_path, thorough):
    run(
        sys.executable,
        "-m",
        "comfy_cli",
        "node",
        "pack",
        cwd=repository,
        env=offline_comfy_cli(tmp_path),
    )
    archive = zipfile.ZipFile(repository / "node.zip")
    names = archive.namelist()
    assert not [name for name in names if name.endswith(".py") and b'"pip"' in archive.read(name)]
    assert {
        "__init__.py",
        "requirements.txt",
        "web/chart.js",
        "workflows/flux_teacache.json",
    } <= set(names)
    left_out = ("tests/", "harness/benchmarks/", "harness/demo/models/", "harness/demo/train")
    assert not [name for name in names if name.startswith(left_out)]
    archive.extractall(pack := tmp_path / "unpacked" / "slipstream")
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(pack.parent)}}
    command = (sys.executable, "-m", "slipstream.harness.cli")
    said = subprocess.run([*command, "benchmark"], capture_output=True, text=True, **outside)
    assert "A git clone has them" in said.stderr
    if thorough:  # It runs every node, Speed Up among them.
        run(*command, "selftest", "--cpu", "--comfyui", comfyui, **outside)


def test_requirements_txt_holds_only_libraries_that_pull_in_no_other():
    for line in (PACK_ROOT / "requirements.txt").read_text().splitlines():
        assert f'"{line}",' in (PACK_ROOT / "pyproject.toml").read_text()
        assert all("extra ==" in need for need in metadata.requires(Requirement(line).name) or ())
