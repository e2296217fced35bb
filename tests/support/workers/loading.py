"""The same random-weight file through core's loader and through ours."""

import atexit
import os
import tempfile
from functools import cache
from pathlib import Path

import folder_paths
import nodes
import psutil
import torch

from slipstream.harness.demo import architectures
from slipstream.nodes.parallel.sequence_parallel_loader import SequenceParallelLoader

from ..models import NETWORKS
from ..zoo import specimen_model

# 3 heads leave a remainder on 2 ranks and on 4; 1 head leaves ranks with none.
KINDS = NETWORKS | {
    "flux_3_heads": lambda: architectures.flux(384, 1, 2),
    "wan_3_heads": lambda: architectures.wan(384, 2),
    "wan_5_heads": lambda: architectures.wan(640, 1, ffn_dim=128),
    "h3": lambda: specimen_model("MiniMax H3").model.diffusion_model,
    "ltx2": lambda: architectures.ltx2(256, 2),
    "wan_2_heads": lambda: architectures.wan(256, 3),
}
_folder = tempfile.TemporaryDirectory()
atexit.register(_folder.cleanup)
FOLDER = Path(_folder.name)
folder_paths.add_model_folder_path("diffusion_models", _folder.name)


@cache
def model_file(kind, seed=0):
    torch.manual_seed(seed)
    path = FOLDER / f"{kind}_{seed}.safetensors"
    architectures.save(KINDS[kind](), path)
    return path


def alone(kind, weight_dtype="default", seed=0):
    return nodes.UNETLoader().load_unet(model_file(kind, seed).name, weight_dtype)[0]


def spread(kind, devices="cpu,cpu", weight_dtype="default", seed=0, **options):
    name = model_file(kind, seed).name
    model = SequenceParallelLoader.execute(name, weight_dtype, devices, **options)[0]
    assert hasattr(model.model, "remote"), "a plain model would equal one process trivially"
    return model


def workers_of(pid=None):
    """The live workers that this process started."""

    def children(parent, word):
        alive = [child for child in parent.children() if child.status() != psutil.STATUS_ZOMBIE]
        return [child for child in alive if word in " ".join(child.cmdline())]

    host = psutil.Process(pid or os.getpid())
    forked = [each for server in children(host, "forkserver") for each in children(server, "")]
    return children(host, "start_worker.py") + forked


def processes_of(model):
    """Returns the workers that hold this model, by rank."""
    children = model.model.remote.workers.executor._processes
    return [psutil.Process(child._process.pid) for child in children]


def assert_close(ours, expected, tolerance=1e-4):
    torch.testing.assert_close(ours.latent, expected.latent, rtol=0, atol=tolerance)
