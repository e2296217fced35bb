"""ComfyUI as a library in this process, for training, the benchmark and tests."""

import sys
from pathlib import Path

from ..runtime.devices import has_gpu


def import_comfyui(root: Path, cpu: bool = False) -> None:
    """Make `comfy` importable, on a GPU where there is one unless `cpu` is set."""
    sys.path.insert(0, str(root))
    from comfy.cli_args import args

    # ComfyUI reads these once, when model_management is first imported.
    args.cpu = cpu or not has_gpu()
    args.use_pytorch_cross_attention = True
