"""A ComfyUI on one device of a cluster, as a Ray actor. Its host needs this package installed."""

import platform
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...runtime import cluster
from ..errors import HarnessError, ServerGone
from ..host import PACK_ROOT
from ..server import ModelFolders, Server
from .servers import OneServer, Task

Files = dict[str, bytes]  # by their path in a folder
Start = Callable[[ModelFolders], AbstractContextManager[Server]]


@dataclass(frozen=True)
class Description:
    host: str
    devices: list[str]
    kind: str  # of its device. Times compare only within one
    software: dict[str, str]
    object_info: dict[str, Any]


def read_files(folder: Path) -> Files:
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


class ServerActor:
    """Runs one ComfyUI. Its methods return a HarnessError, which keeps Ray's traceback out."""

    def __init__(self, start: Start, takes_profiles: bool) -> None:
        self._start, self._takes_profiles = start, takes_profiles
        self._stack = ExitStack()

    def describe(self) -> Description | HarnessError:
        """Starts ComfyUI, or starts it again."""
        import ray

        cluster.take_share_of_cores(ray)
        self._stack.close()
        self._profiles = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        folders = (("slipstream", self._profiles),) if self._takes_profiles else ()
        try:
            self._server = self._stack.enter_context(self._start(folders))
        except HarnessError as error:
            return error
        self._runs = runs = OneServer(self._server.client)
        software = cluster.software(str(PACK_ROOT), str(self._server.host.root))
        software["torch"] = runs.client.system["system"]["pytorch_version"]
        kind = ", ".join(runs.devices).replace("cpu", f"{platform.machine()} CPU")
        host = ray.util.get_node_ip_address()
        return Description(host, runs.devices, kind, software, runs.object_info)

    def identities(self, names: set[str]) -> dict[str, str | None]:
        """Returns the size and hash of the model or input file that each name means here."""
        kinds = self._runs.client.get("/internal/folder_paths")
        folders = [self._server.inputs, *(Path(each) for own in kinds.values() for each in own)]
        found = {
            name: (cluster.file_identity(str(each / name)) for each in folders) for name in names
        }
        return {name: next(filter(None, each), None) for name, each in found.items()}

    def run(self, task: Task, profiles: Files) -> Files | HarnessError:
        write_files(profiles, self._profiles)
        with tempfile.TemporaryDirectory() as scratch:
            try:
                self._runs.run(task, Path(scratch, "run"))
            except ServerGone as error:
                return ServerGone(f"{error}\nComfyUI's log ends:\n{self._server.log(15)}")
            except HarnessError as error:
                return error
            return read_files(Path(scratch, "run"))

    def is_alive(self) -> bool:
        return True
