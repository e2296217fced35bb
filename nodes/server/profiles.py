"""Routes that give a profile's file to the harness, and the profiles' names to the page."""

from typing import TYPE_CHECKING

from ...runtime.methods.stores import files, profile_files
from ...runtime.reporting.events import prompt_server

if TYPE_CHECKING:
    from aiohttp.web import Request, Response


def register_routes() -> None:
    if server := prompt_server():
        server.routes.get("/slipstream/profile")(_profile)
        server.routes.get("/slipstream/profiles")(_names)


async def _profile(request: "Request") -> "Response":
    from aiohttp import web  # ComfyUI as a library has no server

    name = request.query.get("name", "")
    try:
        if profile_files.read(name) is None:
            return web.Response(status=404, text="There is no such profile.")
    except ValueError as error:
        return web.Response(status=400, text=str(error))
    body = files.content_of(profile_files.path_of(name))
    return web.Response(body=body, content_type="application/json")


async def _names(request: "Request") -> "Response":
    from aiohttp import web

    return web.json_response(profile_files.names())
