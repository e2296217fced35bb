"""Speed Up's routes. Each takes the text of a plan as its body."""

from typing import TYPE_CHECKING

from ...cache_backends.deciding.learned import Pin, PlanPart
from ...cache_backends.deciding.records import Settings
from ...cache_backends.deciding.rules import Adviser
from ...runtime.methods.checks.curve import speed_up_curve
from ...runtime.methods.speed_up import publishing
from ...runtime.methods.stores import model_files, plans
from ...runtime.reporting.events import prompt_server

if TYPE_CHECKING:
    from aiohttp.web import Request, Response


def register_speed_up() -> None:
    if server := prompt_server():
        server.add_on_prompt_handler(publishing.note_queued)
        server.routes.post("/slipstream/speed_up/{action:curves|forget}")(_answer)


async def _answer(request: "Request") -> "Response":
    from aiohttp import web  # ComfyUI as a library has no server.

    try:
        parts = plans.parts_in(await request.text())
    except ValueError as error:
        return web.Response(status=400, text=str(error))
    if request.match_info["action"] == "curves":
        return web.json_response([_named_curve(part, pin) for part in parts for pin in part.pins])
    try:
        for part in (each for each in parts if each.pins):  # The others are only passed on.
            model_files.forget(part.weights)
    except OSError as error:
        return web.Response(status=500, text=f"Its file cannot be deleted ({error.strerror}).")
    return web.json_response([])


def _named_curve(part: PlanPart, pin: Pin) -> list[dict[str, object]]:
    """Returns the curve for a pin's conditions, at the size that was last scored."""
    if not part.scores:
        return []
    settings = Settings.of(pin.conditions, part.scores[-1].settings.size)
    adviser = Adviser(settings, pin.fidelity, pin.target, part.scores)
    name = f"{settings.sampler}, {pin.conditions.steps} steps from {settings.start:.0%} noise"
    return [{**point, "job": name} for point in speed_up_curve(adviser)]
