import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from environments.hosts import Host, NoNamespaces, join, two_hosts
from slipstream.harness.host import PACK_ROOT


@dataclass
class Cluster:
    head: Host
    other: Host
    comfyuis: list[Path]  # each host has its own, with its own models

    def rejoin(self):
        self.other.kill()
        self.other.set_link("up")
        join(self.other, SLIPSTREAM_COMFYUI=str(self.comfyuis[1]))


@pytest.fixture(scope="package")
def cluster(pytestconfig, tmp_path_factory):
    from support.workers.loading import (
        FOLDER,
        model_file,
    )  # pytest reads this before ComfyUI is chosen
    from support.workers.vaes import vae_file

    ignore = shutil.ignore_patterns(".git", ".venv", "venv", "*.safetensors", "custom_nodes")
    comfyuis = [tmp_path_factory.mktemp(name) / "ComfyUI" for name in ("head", "other host")]
    files = {"diffusion_models": model_file("wan_2_heads"), "vae": FOLDER / "vae" / vae_file("wan")}
    for folder in comfyuis:
        shutil.copytree(pytestconfig.host.root, folder, ignore=ignore)
        (folder / "custom_nodes").mkdir()
        (folder / "custom_nodes" / "slipstream").symlink_to(PACK_ROOT)
        for kind, file in files.items():
            (folder / "models" / kind).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / "models" / kind)
    try:
        with two_hosts() as hosts:
            (cluster := Cluster(*hosts, comfyuis)).rejoin()
            yield cluster
    except NoNamespaces as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
