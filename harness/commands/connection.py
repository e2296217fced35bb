"""The flags that say which ComfyUI to use and which workflow to give it."""

import argparse
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...nodes.other_packs.old_nodes import OLD_NODES
from ...runtime.cluster import CPU, Wanted, wanted_devices
from ..api.client import Client, Prompt
from ..api.messages import node_label
from ..batch.on_ray import on_cluster
from ..batch.servers import OneServer, Servers
from ..console import say
from ..demo.pretrained import KINDS, REPOSITORY
from ..demo.swap import DEMO_SERVER, on_demo_models, require_demo_models, with_pretrained_weights
from ..errors import HarnessError
from ..graphs.edits import overridden
from ..graphs.speeding_up import sped_up
from ..host import find_host
from ..runner import DEFAULT_TIMEOUT
from ..server import ModelFolders, Server, ServerOptions, running_server
from ..workflow import to_prompt


def seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("must be more than 0")
    return float(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text)


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--comfyui",
        type=Path,
        metavar="DIR",
        help="your ComfyUI (default: the one that this pack sits in, else the pinned copy)",
    )
    add("--python", type=Path, metavar="EXE", help="the Python that runs that ComfyUI")


def add_workflow_flags(
    parser: argparse.ArgumentParser, output: str = "default: a new folder in slipstream-output"
) -> None:
    add = parser.add_argument
    add(
        "workflow",
        type=Path,
        help="JSON in UI or API format, or a picture or video that ComfyUI saved",
    )
    add(
        "--set",
        action="append",
        default=[],
        metavar="NODE.INPUT=VALUE",
        help="override an input; NODE is an id, a title or a class",
    )
    add("--output", type=Path, metavar="DIR", help=output)
    add(
        "--timeout",
        type=seconds,
        default=DEFAULT_TIMEOUT,
        metavar="S",
        help="deadline for a run (default: %(default)g)",
    )
    add("--demo-models", action="store_true", help="swap in the demo models and their sizes")
    add(
        "--pretrained",
        choices=KINDS,
        help=f"swap in real weights, {REPOSITORY}, as this kind of model",
    )
    add("--url", help="use this running ComfyUI instead of starting one")
    add_host_flags(parser)
    add("--models", type=folder, metavar="DIR", help="a further folder like ComfyUI's models")
    add("--inputs", type=folder, metavar="DIR", help="the folder that Load Image reads")
    add("--cpu", action="store_true", help="sample on the CPU even where there is a GPU")
    add(
        "--comfy-arg",
        action="append",
        default=[],
        metavar="ARG",
        help="pass to ComfyUI, as in --comfy-arg=--lowvram",
    )
    add(
        "--start-timeout",
        type=seconds,
        default=ServerOptions.start_timeout,
        metavar="S",
        help="deadline for ComfyUI's start (default: %(default)g)",
    )


def fidelity(text: str) -> float:
    if not 10 <= float(text) <= 100:
        raise argparse.ArgumentTypeError("must be from 10 to 100")
    return float(text)


def add_speed_up_flag(parser: argparse._ActionsContainer) -> None:
    about = "add Speed Up to every sampler, as the page's command does; DB is its fidelity"
    parser.add_argument(
        "--speed-up", nargs="?", const=True, type=fidelity, metavar="DB", help=about
    )


def add_cases_flag(parser: argparse.ArgumentParser) -> None:
    about = "CSV or JSON Lines, with a row of --set values for each request"
    parser.add_argument("--cases", type=Path, metavar="FILE", help=about)


def as_asked(
    flags: argparse.Namespace, workflow: dict[str, Any], info: dict[str, Any]
) -> dict[str, Any]:
    if flags.speed_up is None:
        return workflow
    return sped_up(workflow, info, None if flags.speed_up is True else flags.speed_up)


def add_cluster_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices",
        type=ray_devices,
        metavar="ray[:N]",
        help="spread the runs over the Ray cluster in RAY_ADDRESS, with a ComfyUI for each GPU",
    )


def ray_devices(text: str) -> Wanted:
    try:
        return wanted_devices(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _check_url(flags: argparse.Namespace) -> None:
    for name in ("comfyui", "python", "models", "inputs", "cpu", "comfy_arg", "devices"):
        if flags.url and getattr(flags, name, None):
            flag = "--" + name.replace("_", "-")
            raise HarnessError(f"{flag} is for a ComfyUI that slipstream starts, not --url.")


@contextmanager
def connected(flags: argparse.Namespace, model_folders: ModelFolders = ()) -> Iterator[Client]:
    """`model_folders` come before all others, on a server that this starts."""
    _check_url(flags)
    if flags.url:
        yield Client(flags.url)
    else:
        with started(flags, model_folders) as server:
            yield server.client


@contextmanager
def batch_servers(
    flags: argparse.Namespace, profiles: Path | None = None, one_kind: bool = False
) -> Iterator[Servers]:
    """With `one_kind`, a cluster's times can be compared."""
    _check_url(flags)
    if flags.devices:
        # A host has another working directory.
        paths = {k: v.absolute() for k, v in vars(flags).items() if isinstance(v, Path)}
        cpu = flags.cpu or flags.devices.kind == CPU
        start = partial(started, argparse.Namespace(**vars(flags) | paths | {"cpu": cpu}))
        with on_cluster(flags.devices, start, profiles, one_kind) as servers:
            yield servers
    else:
        with connected(flags, (("slipstream", profiles),) if profiles else ()) as client:
            yield OneServer(client)


def started(
    flags: argparse.Namespace, model_folders: ModelFolders
) -> AbstractContextManager[Server]:
    if flags.demo_models:
        require_demo_models()
    base = DEMO_SERVER if flags.demo_models else ServerOptions()
    if flags.pretrained:
        base = with_pretrained_weights(DEMO_SERVER)
    kinds = [path for path in flags.models.iterdir() if path.is_dir()] if flags.models else []
    options = replace(
        base,
        cpu=flags.cpu,
        model_folders=(*model_folders, *base.model_folders, *((path.name, path) for path in kinds)),
        inputs=flags.inputs,
        arguments=tuple(flags.comfy_arg),
        start_timeout=flags.start_timeout,
    )
    host = find_host(flags.comfyui, flags.python)
    say(f"Starting ComfyUI from {host.root}")
    return running_server(host, options)


def prepared(
    flags: argparse.Namespace, workflow: dict[str, Any], client: Client | Servers
) -> Prompt:
    prompt = to_prompt(workflow, client.object_info)
    if flags.demo_models or flags.pretrained:
        prompt = on_demo_models(prompt, flags.pretrained)
    for key, node in prompt.items():
        old = OLD_NODES.get(node["class_type"])
        if old and old.note and client.object_info.get(node["class_type"], {}).get("replaced"):
            say(f"{node_label(key, prompt)} runs as {old.new_id}: {old.note}.")
    return overridden(prompt, flags.set, client.object_info)
