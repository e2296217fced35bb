"""Checks that every machine of a cluster has the file that ComfyUI's machine has."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ...cluster import file_identity
from ..weights.locations import portable_path
from ..worker.worker import Worker
from .workers import Workers


def check_file(workers: Workers, path: str, timeout: float) -> None:
    first_ranks = {
        rank.host: n for n, rank in reversed(list(enumerate(workers.ranks))) if rank.host
    }
    if not first_ranks:
        return
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(file_identity, path)
        command = partial(Worker.file_identity, path=portable_path(path))
        found = workers.run(command, timeout, list(first_ranks.values()), loads=True)
    for host, (place, identity) in zip(first_ranks, found, strict=True):
        if identity != reading.result():
            state = f"there it is {identity}" if identity else "there is no such file"
            raise ValueError(
                f"The host {host} needs the same file at {place}, but {state}, and here it is "
                f"{reading.result()}. Copy the file to that host."
            )
