"""Workers that are forked from a process which has already imported ComfyUI.

A worker spends some 10 s on imports, and the tests start dozens. The end-to-end and cluster tests,
and all tests under --thorough, start them as the pack does.
"""

import multiprocessing
import os
import subprocess
import threading
from contextlib import contextmanager
from multiprocessing import forkserver
from types import SimpleNamespace

import psutil
import pytest

from slipstream.runtime.parallel.transport import child

CONTEXT = multiprocessing.get_context("forkserver" if os.name == "posix" else None)


def _serve(environment):
    from slipstream.runtime.parallel.transport.serve import serve

    os.environ.update(environment)
    serve()


class ForkedWorker:
    """Offers as much of `subprocess.Popen` as the pack uses."""

    def __init__(self, env):
        self._process = CONTEXT.Process(target=_serve, args=(env,), daemon=True)
        self._process.start()
        self.pid, self.kill, self.returncode = self._process.pid, self._process.kill, None
        self._watch = threading.Thread(target=self._note_the_end, daemon=True)
        self._watch.start()

    def _note_the_end(self):
        self._process.join()  # Only one thread may read the exit code.
        self.returncode = self._process.exitcode

    def wait(self, timeout=None):
        self._watch.join(timeout)

    def poll(self):
        if not psutil.pid_exists(self.pid):
            self.wait()  # Its exit code is on the way from the fork server.
        return self.returncode


def _popen(command, env, **options):
    is_worker = "serve" in command  # The other kind of child is Ray's driver.
    return ForkedWorker(env) if is_worker else subprocess.Popen(command, env=env, **options)


@contextmanager
def forked_workers(comfyui):
    CONTEXT.set_forkserver_preload(["support.workers.preloaded"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLIPSTREAM_TEST_COMFYUI", str(comfyui))
        stand_in = SimpleNamespace(**vars(subprocess) | {"Popen": _popen})
        patch.setattr(child, "subprocess", stand_in)
        yield
    for worker in CONTEXT.active_children():
        worker.kill()
    forkserver._forkserver._stop()  # Waiting for it adds the workers' CPU time to our own.
