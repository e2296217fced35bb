"""Speed Up's routes. Each takes the text of a node's `plan` input as its body."""

from typing import TYPE_CHECKING, get_args

from ...cache_backends.learning.choosing import Chooser, budgets_for
from ...cache_backends.learning.learned import Pin, PlanPart
from ...cache_backends.learning.records import FastKind, Job, Picture, Score
from ...runtime.methods.learning.curve import curve_of
from ...runtime.methods.speed_up import model_files, plans, publishing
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
        return web.json_response([_curve(part, pin) for part in parts for pin in part.pins])
    try:
        for part in parts:
            model_files.forget(part.weights)
    except OSError as error:
        return web.Response(status=500, text=f"Its file cannot be deleted ({error.strerror}).")
    return web.json_response([])


def _curve(part: PlanPart, pin: Pin) -> list[dict[str, object]]:
    """Returns the pinned job's curve, for the size and the prompt that it last had."""
    job = Job.of(pin.conditions, 0.0, "")
    records: list[Score | Picture] = [*part.scores, *part.pictures]
    known = [each for each in records if each.job.start == job.start]
    if not known:
        return []
    job = Job.of(pin.conditions, known[-1].job.size, known[-1].job.extras)
    entry = part.fitting(pin.conditions)
    chooser = Chooser(part.scores, job, known[-1].prompt, entry.pictures if entry else 0)
    options = [(kind, b) for kind in get_args(FastKind) for b in budgets_for(job.evaluations)]
    estimates = chooser.estimates([each for each in options if chooser.has_scored(each[0])])
    name = f"{job.sampler}, {pin.conditions.steps} steps from {job.start:.0%} noise"
    points = curve_of(estimates, job.evaluations, pin.target - pin.fidelity)
    return [{**point, "job": name} for point in points]
