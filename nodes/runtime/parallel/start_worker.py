"""A worker's entry point: `python start_worker.py HOST_PID PACK_NAME PACK_DIR COMFYUI_DIR`."""

import ctypes
import importlib.util
import os
import signal
import sys
import threading
import time
from typing import Any

PR_SET_PDEATHSIG = 1


def _die_with(host_pid: int) -> None:
    import psutil

    if sys.platform == "linux":  # the kernel's own, which ends a frozen worker too
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    host = psutil.Process(host_pid)

    def watch() -> None:
        try:
            while host.is_running() and host.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        finally:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _import_pack(name: str, folder: str) -> None:
    """Under the name that ComfyUI gave it in the host, which is the name in the host's pickles."""
    spec: Any = importlib.util.spec_from_file_location(name, os.path.join(folder, "__init__.py"))
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def main(host_pid: str, pack: str, pack_folder: str, comfyui: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print goes to the host's console, not into the channel
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is for the host
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [comfyui, *(path for path in sys.path if path != here)]
    _die_with(int(host_pid))
    _import_pack(pack, pack_folder)
    importlib.import_module(f"{pack}.nodes.runtime.parallel.serve").serve(sys.stdin.buffer, replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
