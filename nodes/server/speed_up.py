"""Speed Up's routes. Each takes the text of a node's `plan` input as its body."""

from typing import TYPE_CHECKING

from ...cache_backends.auto.placement import LEAST_EVALUATIONS
from ...cache_backends.speed_up.choosing import Chooser
from ...runtime.methods.speed_up import plans, store
from ...runtime.methods.speed_up.report import curve_of
from ...runtime.reporting.events import prompt_server

if TYPE_CHECKING:
    from aiohttp.web import Request, Response


def register_speed_up() -> None:
    if server := prompt_server():
        server.add_on_prompt_handler(plans.note_queued)
        server.routes.post("/slipstream/speed_up/{action:curves|forget}")(_answer)


async def _answer(request: "Request") -> "Response":
    from aiohttp import web  # ComfyUI as a library has no server.

    try:
        stages = plans.stages_in(await request.text())
    except ValueError as error:
        return web.Response(status=400, text=str(error))
    if request.match_info["action"] == "forget":
        for stage in stages:
            store.forget(stage.weights)
        return web.json_response([])
    return web.json_response([curve_of(s, Chooser(s.lesson, LEAST_EVALUATIONS)) for s in stages])
