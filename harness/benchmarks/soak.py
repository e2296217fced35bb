"""Many mixed prompts on one server, some interrupted: nothing may pile up, or carry over."""

import random
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from safetensors.numpy import load_file

from ..api.client import Client, Prompt
from ..console import Row, print_targets, say
from ..demo.swap import DEMO_SERVER, on_demo_models, require_demo_models
from ..errors import HarnessError, WorkflowFailed
from ..host import PACK_ROOT, Host
from ..runner import run_prompt
from ..server import running_server
from ..workflow import read_workflow, to_prompt

INTERRUPTED_SHARE = 0.2
MOST_GROWTH = 0.02
SAMPLERS = ("euler", "uni_pc", "dpmpp_2m", "heun", "euler_ancestral")
PROMPTS = 200
FIRST = ("flux_cache_dit", "wan_teacache", "flux_auto_cache")  # these run first and last


def _varied(prompt: Prompt, chance: random.Random) -> Prompt:
    choices = {
        "seed": chance.randrange(2**32),
        "noise_seed": chance.randrange(2**32),
        "sampler_name": chance.choice(SAMPLERS),
        "batch_size": chance.randint(1, 2),
        **dict.fromkeys(("width", "height"), chance.choice((64, 80, 96))),
    }
    return {
        key: node | {"inputs": {name: choices.get(name, v) for name, v in node["inputs"].items()}}
        for key, node in prompt.items()
    }


def _interrupted(client: Client, prompt: Prompt, at_step: int) -> bool:
    """Interrupts a prompt at a step, and returns whether that arrived before the prompt's end."""

    def listener(kind: str, data: dict[str, Any]) -> None:
        if kind == "progress" and data["value"] == at_step:
            client.request("POST", "/interrupt", json={"prompt_id": data["prompt_id"]})

    try:
        client.execute(prompt, 600, listener)
    except HarnessError as error:
        if isinstance(error, WorkflowFailed) or "interrupted" not in str(error):
            raise
        return True
    return False


def _latents(client: Client, prompts: list[Prompt], folder: Path) -> list[bytes]:
    """Runs the prompts and returns their latents, since 8-bit pictures hide small differences."""
    results = []
    for index, prompt in enumerate(prompts):
        sampler = next(key for key, node in prompt.items() if node["class_type"] == "KSampler")
        inputs = {"samples": [sampler, 0], "filename_prefix": "soak"}
        save = {"class_type": "SaveLatent", "inputs": inputs}
        run_prompt(client, prompt | {"latent": save}, folder / str(index))
        (path,) = (folder / str(index)).glob("*.latent")
        results.append(load_file(path)["latent_tensor"].tobytes())
    return results


def run_benchmark(host: Host, cpu: bool) -> bool:
    """Prints a table, and returns whether every target was met."""
    require_demo_models()
    chance, resident, interrupts = random.Random(0), [], 0
    with (
        running_server(host, replace(DEMO_SERVER, cpu=cpu)) as server,
        tempfile.TemporaryDirectory() as scratch,
    ):
        client, info = server.client, server.client.object_info
        examples = {
            path.stem: on_demo_models(to_prompt(read_workflow(path), info))
            for path in sorted((PACK_ROOT / "workflows").glob("*.json"))
        }
        fixed = [examples[name] for name in FIRST]
        first = _latents(client, fixed, Path(scratch, "first"))
        for index in range(PROMPTS):
            prompt = _varied(chance.choice(list(examples.values())), chance)
            if chance.random() < INTERRUPTED_SHARE:
                interrupts += _interrupted(client, prompt, chance.randint(1, 6))
            else:
                client.execute(prompt, 600)
            client.request("POST", "/history", json={"clear": True})  # ComfyUI keeps 10,000
            resident.append(psutil.Process(server.pid).memory_info().rss / 1e6)
            if index % 20 == 19:
                say(f"{index + 1} prompts, {resident[-1]:.0f} MB")
        same = first == _latents(client, fixed, Path(scratch, "last"))
    _, early, _, late = (float(np.median(part)) for part in np.array_split(resident, 4))
    flat = late <= early * (1 + MOST_GROWTH)
    memory = f"{early:.0f} MB, then {late:.0f} MB ({late / early - 1:+.1%})"
    rows: list[Row] = [
        ["Memory in the second and the last quarter", memory, f"at most +{MOST_GROWTH:.0%}", flat],
        [
            "The last latents against the first",
            "identical" if same else "differ",
            "identical",
            same,
        ],
    ]
    caption = f"{PROMPTS} prompts on the demo models, of which {interrupts} were interrupted."
    return print_targets(["What", "Measured", "Target", "Met"], rows, caption)
