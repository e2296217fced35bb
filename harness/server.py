"""A headless ComfyUI on loopback, for as long as a `with` block lasts."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..runtime import launch
from .api.client import Client
from .errors import HarnessError, ServerGone
from .host import PACK_ROOT, Host
from .links import installed_pack, link_folder

ModelFolders = tuple[tuple[str, Path], ...]  # ComfyUI's name for the kind, and a folder
LOOPBACK = "127.0.0.1"
THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_HAS_ACCELERATOR = (
    "import sys, torch; "
    "sys.exit(not any(hasattr(torch, k) and getattr(torch, k).is_available() "
    "for k in ('cuda', 'mps', 'xpu')))"
)


@dataclass(frozen=True)
class ServerOptions:
    cpu: bool = False
    isolated: bool = False  # without the host's own models, inputs and custom nodes
    model_folders: ModelFolders = ()
    packs: tuple[Path, ...] = ()  # custom nodes besides Slipstream
    inputs: Path | None = None
    arguments: tuple[str, ...] = ()
    start_timeout: float = 300.0
    threads: int | None = None


@dataclass(frozen=True)
class Server:
    client: Client
    pid: int
    folder: Path
    host: Host
    inputs: Path

    def log(self, lines: int | None = None) -> str:
        text = (self.folder / "comfyui.log").read_text(encoding="utf-8", errors="replace")
        return text if lines is None else "\n".join(text.splitlines()[-lines:])


@contextmanager
def running_server(host: Host, options: ServerOptions | None = None) -> Iterator[Server]:
    options = options or ServerOptions()
    with tempfile.TemporaryDirectory(prefix="slipstream-", ignore_cleanup_errors=True) as scratch:
        folder, port = Path(scratch), _free_port()
        command = [
            *(str(host.python), launch.__file__, str(os.getpid())),
            str(host.root / "main.py"),
            *options.arguments,
            *_folder_arguments(host, options, folder),
            *("--listen", LOOPBACK, "--port", str(port)),  # last, so that nothing overrides them
            *(
                "--database-url",
                "sqlite:///:memory:",
                "--disable-api-nodes",
                "--disable-auto-launch",
            ),
            *_device_arguments(host, options),
        ]
        threads = dict.fromkeys(THREAD_COUNTS if options.threads else (), str(options.threads))
        with (folder / "comfyui.log").open("wb") as log:
            process = subprocess.Popen(
                command,
                cwd=host.root,
                env={**os.environ, **threads, "PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        inputs = (
            options.inputs or (folder if options.isolated or host.pinned else host.root) / "input"
        )
        server = Server(Client(f"http://{LOOPBACK}:{port}"), process.pid, folder, host, inputs)
        try:
            _wait_until_up(server, process, options.start_timeout)
            yield server
        except ServerGone as error:
            raise HarnessError(f"{error}\nComfyUI's log ends:\n{server.log(15)}") from error
        finally:
            _stop(process)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def _folder_arguments(host: Host, options: ServerOptions, folder: Path) -> list[str]:
    """Returns arguments that make the server write only to `folder`, and prepares that folder."""
    isolated = options.isolated or host.pinned
    packs = folder / ("custom_nodes" if isolated else "packs")
    packs.mkdir()
    if isolated or installed_pack(host.root) is None:
        link_folder(PACK_ROOT, packs / "slipstream")
    for pack in options.packs:
        link_folder(pack.resolve(), packs / pack.name)
    search = [*options.model_folders, *([] if isolated else [("custom_nodes", packs)])]
    paths = {f"slipstream{i}": {kind: str(path.resolve())} for i, (kind, path) in enumerate(search)}
    config = folder / "paths.yaml"
    config.write_text(json.dumps(paths, ensure_ascii=False), encoding="utf-8")  # JSON is YAML
    arguments = ["--extra-model-paths-config", str(config)]
    for kind in ("output", "temp", "user"):
        (folder / kind).mkdir()
        arguments += [f"--{kind}-directory", str(folder / kind)]
    if options.inputs is not None:
        arguments += ["--input-directory", str(options.inputs.resolve())]
    return [*arguments, "--base-directory", str(folder)] if isolated else arguments


def _device_arguments(host: Host, options: ServerOptions) -> list[str]:
    probe = [str(host.python), "-c", _HAS_ACCELERATOR]
    if not options.cpu and subprocess.run(probe, capture_output=True, check=False).returncode == 0:
        return []
    # ComfyUI's default attention on the CPU is several times slower, and it allows only one.
    chosen = any(a.startswith("--use-") and a.endswith("-attention") for a in options.arguments)
    return ["--cpu"] if chosen else ["--cpu", "--use-pytorch-cross-attention"]


def _wait_until_up(server: Server, process: "subprocess.Popen[bytes]", timeout: float) -> None:
    host, deadline = server.host, time.monotonic() + timeout
    while not server.client.is_up():
        if process.poll() is not None:
            advice = ""
            if "ModuleNotFoundError" in server.log(5):
                advice = (
                    f" {host.python} lacks a package that it needs: pass --python with the one "
                    f"that runs your ComfyUI, or install {host.root / 'requirements.txt'} into it."
                )
            raise ServerGone(f"ComfyUI exited with code {process.returncode} on start.{advice}")
        if time.monotonic() > deadline:
            raise ServerGone(f"ComfyUI did not start within {timeout:g} s (--start-timeout).")
        time.sleep(0.2)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is not None:
        return
    with suppress(psutil.NoSuchProcess):
        # A virtual environment's Python on Windows is a launcher, with the server as its child.
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
    process.kill()  # its database is in memory and its folders are ours: nothing to lose
    process.wait()
