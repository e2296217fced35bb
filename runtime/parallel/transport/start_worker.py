"""A child process's entry point: `start_worker.py LOOP PACK_NAME PACK_DIR COMFYUI_DIR`."""

import ctypes
import importlib.util
import os
import signal
import sys
from types import ModuleType

PR_SET_PDEATHSIG = 1


def import_transport(module: str, pack: str, pack_folder: str, comfyui: str) -> ModuleType:
    """Imports a transport module, naming the pack as ComfyUI did so that its pickles load."""
    sys.path.insert(0, comfyui)
    spec = importlib.util.spec_from_file_location(pack, os.path.join(pack_folder, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules[pack] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[pack])
    return importlib.import_module(f"{pack}.runtime.parallel.transport.{module}")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is for the host
    if sys.platform == "linux":  # unlike launch.py's watch, this ends a frozen worker too
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    del sys.path[0]  # this folder
    import_transport(*sys.argv[1:]).serve()
