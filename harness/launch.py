"""Runs ComfyUI's main.py, and ends with the harness even if the harness is killed.

    python launch.py HARNESS_PID MAIN_PY [ComfyUI's arguments]

Runs on the host's Python, so it imports only what ComfyUI itself requires.
"""

import os
import runpy
import sys
import threading
import time

import psutil


def _exit_with(harness: psutil.Process) -> None:
    try:
        while harness.is_running() and harness.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    finally:
        os._exit(1)


if __name__ == "__main__":
    watched = psutil.Process(int(sys.argv[1]))
    threading.Thread(target=_exit_with, args=(watched,), daemon=True).start()
    sys.argv = sys.argv[2:]
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(os.path.realpath(__file__))]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
