"""Runs on a Ray cluster. Only this process writes results, so a run tried twice lands once."""

import re
import shutil
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...runtime import cluster
from ..console import say
from ..errors import HarnessError, ServerGone
from ..host import PACK_ROOT
from ..runner import PROFILES
from .actor import Description, Files, ServerActor, Start, read_files, write_files
from .servers import Item, Result, Task, is_done

SECONDS_OF_SILENCE, MOST_TRIES = 20.0, 3
FILE_NAME = re.compile(r"[^\n]{1,200}\.(?!json)\w{2,11}")  # a profile is sent, and may change


class HostLost(Exception):
    pass


@dataclass(frozen=True)
class Member:
    actor: Any
    about: Description


@contextmanager
def on_cluster(
    wanted: cluster.Wanted, start: Start, profiles: Path | None = None, one_kind: bool = False
) -> Iterator["ClusterServers"]:
    """Starts a ComfyUI on each device. All get the folder `profiles`, and add what they learn."""
    if find_spec("ray") is None:
        raise HarnessError(f"--devices needs Ray. Install it with: {cluster.INSTALL_COMMAND}")
    try:
        ray = cluster.connect()
        try:
            actor_class = ray.remote(ServerActor).options
            places = cluster.reserve(ray, wanted)
            actors = [actor_class(**each).remote(start, profiles is not None) for each in places]
            say(f"Starting {len(actors)} ComfyUIs on the cluster")
            yield ClusterServers(ray, _members(ray, actors, one_kind), profiles)
        finally:
            ray.shutdown()  # which ends the actors, and their ComfyUIs with them
    except cluster.ClusterError as error:
        raise HarnessError(str(error)) from None


def _members(ray: Any, actors: list[Any], one_kind: bool) -> list[Member]:
    starting = [actor.describe.remote() for actor in actors]
    try:
        members = [Member(a, _result(ray, a, r)) for a, r in zip(actors, starting, strict=True)]
    except HostLost as error:
        raise HarnessError(
            f"A host could not start ComfyUI. Each needs the `slipstream` command installed in "
            f"Ray's Python. Ray says: {error}"
        ) from None
    ours = {"Slipstream": cluster.software(str(PACK_ROOT), "")["Slipstream"]}
    for about in (member.about for member in members):
        first = members[0].about
        cluster.check_software(about.host, about.software, ours)
        cluster.check_software(about.host, about.software, first.software, f"on {first.host}")
    kept = of_the_commonest_kind(members) if one_kind else members
    for member in members:
        if member not in kept:
            say(f"Leaving out {member.about.kind} on {member.about.host}: its times would differ")
            ray.kill(member.actor)
    return kept


def of_the_commonest_kind(members: list[Member]) -> list[Member]:
    counts = Counter(member.about.kind for member in members)
    kind = max(sorted(counts), key=counts.__getitem__)
    return [member for member in members if member.about.kind == kind]


def _result(ray: Any, actor: Any, pending: Any) -> Any:
    """Waits for a result, and gives up on a silent host sooner than Ray's minute or more."""
    try:
        while not ray.wait([pending], timeout=1)[0]:
            if not ray.wait([pending, actor.is_alive.remote()], timeout=SECONDS_OF_SILENCE)[0]:
                raise HostLost(f"no answer within {SECONDS_OF_SILENCE:g} s")
        result = ray.get(pending, timeout=15 * SECONDS_OF_SILENCE)  # videos take a while to come
    except ray.exceptions.RayError as error:
        raise HostLost(str(error).strip().splitlines()[-1]) from None
    if isinstance(result, HarnessError):
        raise result
    return result


class ClusterServers:
    def __init__(self, ray: Any, members: list[Member], profiles: Path | None) -> None:
        self._ray, self._profiles = ray, profiles
        self.object_info, self.devices = members[0].about.object_info, members[0].about.devices
        self._idle, self._left = list(members), len(members)
        self._changed = threading.Condition()
        self._folders: dict[Path, threading.Lock] = defaultdict(threading.Lock)
        self._files: dict[str, tuple[str, str | None]] = {}  # as the first host to use each has it

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        threads = ThreadPoolExecutor(max(1, self._left))
        try:
            yield from threads.map(function, items)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def run(self, task: Task, folder: Path) -> None:
        with self._folders[folder]:  # two variants may come to the same prompt
            for tries_left in reversed(range(MOST_TRIES)):
                if is_done(folder):
                    return
                member, is_lost = self._take(), False
                try:
                    self._keep(self._run_on(member, task), folder)
                except (HostLost, ServerGone) as error:
                    is_lost = isinstance(error, HostLost) or not self._restarted(member)
                    cause = f"Lost the ComfyUI on {member.about.host} ({error})."
                    if not tries_left:
                        raise ServerGone(
                            f"{cause} This run has failed {MOST_TRIES} times."
                        ) from None
                    say(f"{cause} Its run starts again.")
                finally:
                    self._give_back(member, is_lost)

    def _take(self) -> Member:
        with self._changed:
            self._changed.wait_for(lambda: self._idle or not self._left)
            if not self._left:
                raise ServerGone("Every host is lost. Give the same --output to resume.")
            return self._idle.pop(0)

    def _give_back(self, member: Member, is_lost: bool) -> None:
        with self._changed:
            if is_lost:
                self._left -= 1
                self._ray.kill(member.actor)
            else:
                self._idle.append(member)
            self._changed.notify_all()

    def _restarted(self, member: Member) -> bool:
        try:
            return bool(_result(self._ray, member.actor, member.actor.describe.remote()))
        except (HostLost, HarnessError):
            return False

    def _run_on(self, member: Member, task: Task) -> Files:
        actor, host = member.actor, member.about.host
        values = (value for node in task.prompt.values() for value in node["inputs"].values())
        names = {value for value in values if isinstance(value, str) and FILE_NAME.fullmatch(value)}
        for name, own in _result(self._ray, actor, actor.identities.remote(names)).items():
            other, expected = self._files.setdefault(name, (host, own))
            if own != expected:
                raise cluster.ClusterError(
                    f"{name} is {own or 'missing'} on {host}, and {expected or 'missing'} on "
                    f"{other}. Copy the same file to both."
                )
        profiles = read_files(self._profiles) if self._profiles else {}
        return dict(_result(self._ray, actor, actor.run.remote(task, profiles)))

    def _keep(self, files: Files, folder: Path) -> None:
        partial = folder.with_name(f"{folder.name}.partial")
        for each in (partial, folder):
            shutil.rmtree(each, ignore_errors=True)
        write_files(files, partial)
        if self._profiles:
            write_files(read_files(partial / PROFILES), self._profiles)
        partial.rename(folder)
