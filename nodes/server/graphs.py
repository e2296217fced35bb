"""Routes that tell the page about a prompt: where Speed Up goes, and what ran with which node."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from ...runtime.methods.speed_up import publishing
from ...runtime.reporting import events
from ...runtime.reporting.graph import schema_of
from ..wiring import Json, Wiring

if TYPE_CHECKING:
    from aiohttp.web import Request, Response


def register_graph_routes() -> None:
    if server := events.prompt_server():
        server.routes.post("/slipstream/wiring")(_tasks)
        server.routes.post("/slipstream/queue/{prompt_id}")(_queue)


def _wiring(prompt: Json) -> Wiring:
    kinds = {node.get("class_type") for node in prompt.values()}
    prompt = {key: {"class_type": "", **node} for key, node in prompt.items()}
    return Wiring(prompt, {kind: schema_of(kind) for kind in kinds})


async def _tasks(request: "Request") -> "Response":
    from aiohttp import web  # ComfyUI as a library has no server.

    body = await request.json()
    tasks = _wiring(body.pop("prompt")).tasks(**body)
    return web.json_response(list(map(asdict, tasks)))


async def _queue(request: "Request") -> "Response":
    """Takes the prompt, and gives its runs, its plan and our nodes whose MODEL no sampler gets."""
    from aiohttp import web

    wiring = _wiring(prompt := await request.json())
    ours = (key for key, node in prompt.items() if node["class_type"].startswith("Slipstream"))
    models = (key for key in ours if "MODEL" in schema_of(prompt[key]["class_type"])["output"])
    unused = [key for key in models if not wiring.reaches_a_sampler(key)]
    own = request.match_info["prompt_id"]
    plan = publishing.of_queue(own).carried_plan
    return web.json_response({"runs": events.runs_sent(own), "unused": unused, "plan": plan})
