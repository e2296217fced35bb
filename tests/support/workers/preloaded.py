"""The imports of the process that forked.py forks its workers from."""

import gc
import os
from importlib import import_module
from pathlib import Path

import torch

from slipstream.harness.library import import_comfyui

torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
import_comfyui(Path(os.environ["SLIPSTREAM_TEST_COMFYUI"]), cpu=True)
for name in ("slipstream.runtime.parallel.worker.worker", "support.zoo", "support.workers.forked"):
    import_module(name)
import_module("slipstream.cache_backends.cache_dit").library()
gc.freeze()
