"""A node pack of its own, which only the harness loads: the demo models' text encoder and VAE."""

from typing import Any


def comfy_entrypoint() -> Any:
    from .loaders import StandInExtension

    return StandInExtension()
