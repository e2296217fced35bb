"""Look-alikes of newer ComfyUI's Start Loop and End Loop, and of other packs' odd nodes.

As there, the start copies the body for each pass, shows each copy as its original, chains the
passes, and cuts the links of the end.
"""

import copy
import time
from itertools import count
from pathlib import Path

import folder_paths
import torch
from comfy.model_management import load_models_gpu
from comfy.model_patcher import ModelPatcher
from comfy_execution.graph_utils import GraphBuilder, is_link

from .samplers import Steady

results = {}


class Node:
    CATEGORY, FUNCTION, RETURN_TYPES = "test", "run", ("*",)

    @classmethod
    def IS_CHANGED(cls, **_):
        return float("nan")


class LoopStart(Node):
    RETURN_TYPES = ("*", "INT")

    @classmethod
    def INPUT_TYPES(cls):
        hidden = {"prompt": "DYNPROMPT", "own": "UNIQUE_ID"}
        return {"required": {"item": ("*",), "passes": ("INT", {})}, "hidden": hidden}

    def run(self, item, passes, prompt, own):
        nodes, graph = prompt.get_original_prompt(), GraphBuilder()
        end = next(key for key, node in nodes.items() if node["class_type"] == "LoopEnd")

        def is_in_body(value):
            inputs = nodes[value[0]]["inputs"].values() if is_link(value) else ()
            return is_link(value) and (value[0] == own or any(map(is_in_body, inputs)))

        def copied(value, index, carried):
            if not is_in_body(value):
                return value
            if value[0] == own:
                return carried
            node = nodes[value[0]]
            inputs = {name: copied(each, index, carried) for name, each in node["inputs"].items()}
            copy = graph.node(node["class_type"], f"{index}_{value[0]}", **inputs)
            copy.set_override_display_id(value[0])
            return copy.out(value[1])

        carried = nodes[own]["inputs"]["item"]
        for index in range(passes):
            carried = copied(nodes[end]["inputs"]["item"], index, carried)
        prompt.ephemeral_prompt[end] = {"class_type": "LoopEnd", "inputs": {}}
        done = graph.node("LoopResult", item=carried).out(0)
        return {"result": (item, done), "expand": graph.finalize()}


class LoopResult(Node):
    RETURN_TYPES = ("INT",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"item": ("*",)}}

    def run(self, item):
        results["last"] = item
        return (0,)


class LoopEnd(Node):
    @classmethod
    def INPUT_TYPES(cls):
        # The original body must never run, and the end must wait for the copies.
        inputs = {"item": ("*", {"lazy": True}), "done": ("INT", {"forceInput": True})}
        return {"optional": inputs}

    def run(self):
        return (results["last"],)


class PassVae(Node):
    RETURN_TYPES = ("LATENT", "VAE")

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"latent": ("LATENT",), "vae": ("VAE",)}}

    def run(self, latent, vae):
        return latent, vae


class ContrastVae(Node):
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"vae": ("VAE",)}}

    def run(self, vae):
        harsh = copy.copy(vae)
        harsh.decode = lambda latent: vae.decode(latent) * 40 % 1
        return (harsh,)


class WaitForFile(Node):
    """Holds the queue until a test lets it go on."""

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"item": ("*",)}}

    def run(self, item):
        file = Path(folder_paths.get_output_directory(), "go on")
        while not file.exists():
            time.sleep(0.05)
        file.unlink()
        return (item,)


class WaitInEachCall(Node):
    """Holds each of a model's first calls until a test lets it go on."""

    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "calls": ("INT", {"default": 7})}}

    @classmethod
    def IS_CHANGED(cls, **_):
        return 0

    def run(self, model, calls):
        def waiting(apply, call):
            """The file has a character for each call that may run. No failed test holds it long."""
            number, deadline = next(made), time.monotonic() + 20
            while number < calls and time.monotonic() < deadline:
                if file.exists() and len(file.read_text()) > number:
                    break
                time.sleep(0.02)
            return apply(call["input"], call["timestep"], **call["c"])

        model, made = model.clone(), count()
        file = Path(folder_paths.get_output_directory(), "calls")
        model.set_model_unet_function_wrapper(waiting)
        return (model,)


class OddModel(Node):
    """Loads a model whose record of its file is not in core's form."""

    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {}

    def run(self):
        model = ModelPatcher(torch.nn.Linear(1, 1), *[torch.device("cpu")] * 2)
        model.cached_patcher_init = object()
        load_models_gpu([model])
        return (model,)


NODE_CLASS_MAPPINGS = {
    node.__name__: node for node in (*Node.__subclasses__(), *Steady.__subclasses__())
}
