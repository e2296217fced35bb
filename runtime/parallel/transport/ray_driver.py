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


def serve() -> None:
    control = Link()
    control.beat_while(lambda: True)
    wanted = pickle.loads(control.receive())
    control.receive()
    try:
        ray = cluster.connect()
        actors, places = _start_actors(ray, wanted)
    except Exception as error:  # whatever it is, the host has to hear of it
        control.send(pickle.dumps((None, str(error).strip().splitlines()[-1])))
    else:
        control.send(pickle.dumps((places, None)))
        for actor in actors:
            threading.Thread(target=_relay, args=(ray, actor, Link()), daemon=True).start()
    with suppress(EOFError, OSError):
        control.receive()
    os._exit(0)


def _start_actors(ray: Any, wanted: cluster.Wanted) -> tuple[list[Any], list[dict[str, Any]]]:
    for module in (ray_actor, start_worker):
        ray.cloudpickle.register_pickle_by_value(module)
    actor_class = ray.remote(runtime_env={"env_vars": ray_actor.ENVIRONMENT})(ray_actor.WorkerActor)
    actors = [
        actor_class.options(**options).remote(*sys.argv[2:])
        for options in cluster.reserve(ray, wanted)
    ]
    places = ray.get([actor.place.remote() for actor in actors])
    ours = cluster.software(*sys.argv[3:])
    for place in places:
        cluster.check_software(place["host"], place["software"], ours)
    order = sorted(
        range(len(actors)), key=lambda index: (places[index]["host"], places[index]["device"])
    )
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
