"""Runs a script that ends with its parent, even if the parent is killed.

    python launch.py PARENT_PID SCRIPT [arguments]

It starts ComfyUI for the harness, and workers for ComfyUI. It runs on ComfyUI's Python, so it
imports only what ComfyUI itself requires.
"""

import os
import runpy
import sys
import threading
import time

import psutil


def _exit_with(parent: psutil.Process) -> None:
    try:
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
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
