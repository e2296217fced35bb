"""The child process that joins the Ray cluster, and relays each rank's messages to its actor.

Ray ends a driver that loses its cluster, which must not be ComfyUI. And Ray frees a driver's
actors when it ends, as this process does with ComfyUI, however that ends.
"""

import os
import pickle
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import Any

from ... import cluster
from . import ray_actor, start_worker
from .link import Link

SECONDS_TO_PLACE = 15


def serve() -> None:
    control = Link()
    control.beat_while(lambda: True)
    kind, count = pickle.loads(control.receive())
    control.receive()
    try:
        ray = cluster.connect()
        actors, places = _start_actors(ray, kind, count)
    except Exception as error:  # whatever it is, the host has to hear of it
        control.send(pickle.dumps((None, str(error))))
    else:
        control.send(pickle.dumps((places, None)))
        for actor in actors:
            threading.Thread(target=_relay, args=(ray, actor, Link()), daemon=True).start()
    with suppress(EOFError, OSError):
        control.receive()
    os._exit(0)


def _start_actors(ray: Any, kind: str, count: int) -> tuple[list[Any], list[dict[str, Any]]]:
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    nodes = cluster.reachable_nodes(ray)
    total = int(sum(node["Resources"].get(kind, 0) for node in nodes))
    if total < max(count, 2):
        raise cluster.ClusterError(
            f"This needs {max(count, 2)} {kind}s, and the Ray cluster has {total} on the "
            f"{len(nodes)} of its hosts that answer. Check `ray status`, or ask for fewer devices."
        )
    count, ids = count or total, ",".join(node["NodeID"] for node in nodes)
    group = ray.util.placement_group(
        [{kind: 1}] * count,
        # GPUs of one host exchange fastest. CPU workers would only take each other's cores.
        strategy="PACK" if kind == "GPU" else "SPREAD",
        bundle_label_selector=[{cluster.NODE_LABEL: f"in({ids})"}] * count,
    )
    if not group.wait(SECONDS_TO_PLACE):
        raise cluster.ClusterError(
            f"Other jobs hold the Ray cluster's {kind}s, so {count} are not free. See `ray status`."
        )
    for module in (ray_actor, start_worker):
        ray.cloudpickle.register_pickle_by_value(module)
    actor_class = ray.remote(ray_actor.WorkerActor).options
    actors = [
        actor_class(
            num_cpus=int(kind == "CPU"),
            num_gpus=int(kind == "GPU"),
            max_concurrency=2,  # one thread answers the heartbeat
            runtime_env={"env_vars": ray_actor.ENVIRONMENT},
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        ).remote(*sys.argv[2:])
        for index in range(count)
    ]
    places = ray.get([actor.place.remote() for actor in actors])
    ours = cluster.software(*sys.argv[3:])
    for place in places:
        cluster.check_software(place["host"], place["software"], ours)
    order = sorted(range(count), key=lambda index: (places[index]["host"], places[index]["device"]))
    return [actors[index] for index in order], [places[index] for index in order]


def _relay(ray: Any, actor: Any, link: Link) -> None:
    link.beat_while(partial(_is_alive, ray, actor))
    with suppress(EOFError, OSError, ray.exceptions.RayError):
        ray.get(actor.greet.remote(link.receive()))
        while True:
            link.send(ray.get(actor.answer.remote(link.receive())))
    link.close()  # the host takes that for the rank's end


def _is_alive(ray: Any, actor: Any) -> bool:
    try:
        return bool(ray.get(actor.is_alive.remote()))
    except ray.exceptions.RayError:
        return False
