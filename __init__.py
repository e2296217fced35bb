"""Slipstream: caches and timing for diffusion transformers in ComfyUI."""

import logging
from typing import Any

WEB_DIRECTORY = "./web"


def comfy_entrypoint() -> Any:
    # Imported here so that the harness and pytest can import this package without ComfyUI.
    try:
        from .nodes.extension import SlipstreamExtension
    except Exception:
        logging.exception("Slipstream failed to load")  # ComfyUI drops the traceback
        raise
    return SlipstreamExtension()
