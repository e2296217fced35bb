"""Titles and an order for our templates, and the title of our command's button.

ComfyUI titles a pack's template with its file's name, and lists them as the disk does. Scripts
rely on those names, so the files keep them, and the list gets a title that is served as well.
"""

import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ...runtime.reporting.events import prompt_server

if TYPE_CHECKING:
    from aiohttp.web import Request, StreamResponse

WORKFLOWS = Path(__file__).parents[2] / "workflows"
ROUTE = "/workflow_templates"
COMMANDS = {"Slipstream_SpeedUpWorkflow": {"label": "Speed up this workflow"}}
FILES = {  # by title
    "FLUX with Speed Up": "flux_speed_up",
    "Wan with Speed Up": "wan_speed_up",
    "FLUX - hunt for a seed with fast drafts": "flux_seed_hunt",
    "FLUX with Auto Cache": "flux_auto_cache",
    "Wan with Auto Cache": "wan_auto_cache",
    "FLUX - measure what a cache costs": "flux_measure_fidelity",
    "FLUX - learn a profile": "flux_profile_learn",
    "FLUX with a learned profile": "flux_profile_apply",
    "FLUX with Cache-DiT": "flux_cache_dit",
    "FLUX with TeaCache": "flux_teacache",
    "FLUX - cached beside uncached": "flux_cached_vs_uncached",
    "FLUX Kontext with TeaCache": "flux_kontext_teacache",
    "Wan with Cache-DiT": "wan_cache_dit",
    "Wan with TeaCache": "wan_teacache",
    "Wan image to video with TeaCache": "wan_i2v_teacache",
    "Wan - two experts with Cache-DiT": "wan22_two_experts_cache_dit",
    "Qwen-Image-Edit with the encode cache": "qwen_edit_encode_cache",
    "FLUX on several GPUs": "flux_sequence_parallel",
    "Wan on several GPUs": "wan_sequence_parallel",
    "MiniMax H3 on several GPUs": "h3_sequence_parallel",
    "LTX-2 on several GPUs": "ltx2_sequence_parallel",
    "Qwen-Image on several GPUs": "qwen_image_sequence_parallel",
    "Z-Image on several GPUs": "z_image_sequence_parallel",
}


def register_titles() -> None:
    if server := prompt_server():
        from aiohttp import web  # ComfyUI as a library has no server

        server.app.middlewares.append(web.middleware(_with_titles))


async def _with_titles(
    request: "Request", handler: Callable[["Request"], Awaitable["StreamResponse"]]
) -> "StreamResponse":
    from aiohttp import web

    path, pack = request.path.removeprefix("/api"), WORKFLOWS.parent.name
    title, _, suffix = path.removeprefix(f"{ROUTE}/{pack}/").rpartition(".")
    if title in FILES and suffix in ("json", "jpg"):
        return web.FileResponse(WORKFLOWS / f"{FILES[title]}.{suffix}")
    response = await handler(request)
    if path in (ROUTE, "/i18n") and isinstance(response, web.Response) and response.status == 200:
        listed = json.loads(response.text or "{}")
        if path != ROUTE:  # The button on a selected node takes its tooltip only from here.
            listed.setdefault("en", {}).setdefault("commands", {}).update(COMMANDS)
        elif pack in listed:
            listed[pack] = [*FILES, *(name for name in listed[pack] if name not in FILES.values())]
        response.text = json.dumps(listed)
    return response
