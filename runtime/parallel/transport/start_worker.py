"""A local worker's entry point: `start_worker.py CONNECTION PACK_NAME PACK_DIR COMFYUI_DIR`."""

import ctypes
import importlib.util
import os
import signal
import sys
from multiprocessing.connection import Connection

PR_SET_PDEATHSIG = 1


def _import_pack(name: str, folder: str) -> None:
    """Under the name that ComfyUI gave it in the host, which is the name in the host's pickles."""
    spec = importlib.util.spec_from_file_location(name, os.path.join(folder, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def main(connection: str, pack: str, pack_folder: str, comfyui: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is for the host
    if sys.platform == "linux":  # unlike launch.py's watch, this ends a frozen worker too
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    sys.path[0] = comfyui  # in the place of this folder
    os.set_inheritable(int(connection), False)  # or a child of ours would hide our end
    _import_pack(pack, pack_folder)
    loop = importlib.import_module(f"{pack}.runtime.parallel.transport.serve")
    loop.serve(Connection(int(connection)))


if __name__ == "__main__":
    main(*sys.argv[1:])
