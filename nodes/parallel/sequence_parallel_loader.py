import logging
from typing import TYPE_CHECKING

import folder_paths
import torch
from comfy_api.latest import io

from ...runtime.devices import has_nccl
from ...runtime.libraries import require_distributed
from ...runtime.parallel.device_lists import (
    DEFAULT_TIMEOUT,
    WITHOUT_NCCL,
    choose_devices,
    gpu_count,
)
from ...runtime.parallel.layout import LAYOUTS, REPLICATED, SHARDED, TENSOR_PARALLEL, WEIGHTS
from ...runtime.parallel.weights.files import ModelFile
from ...runtime.parallel.weights.gguf_files import is_gguf
from ...runtime.reporting import journal
from ...runtime.reporting.events import show_activity
from ..inputs import CATEGORY, SPEED_WORDS, timeout_input

if TYPE_CHECKING:
    from ...runtime.parallel.host.remote import RemoteModel

FOLDERS = ("diffusion_models", "checkpoints")  # a name in both means the first
WEIGHT_DTYPES: dict[str, dict[str, object]] = {
    "default": {},
    "fp8_e4m3fn": {"dtype": torch.float8_e4m3fn},
    "fp8_e4m3fn_fast": {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}


class SequenceParallelLoader(io.ComfyNode):
    HAS_INTERMEDIATE_OUTPUT = True  # ComfyUI then sends its note also where it reuses the model.

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SlipstreamSequenceParallelLoader",
            display_name="Sequence-Parallel Loader",
            category=CATEGORY,
            search_aliases=[*SPEED_WORDS, "gpu", "multi gpu", "raylight", "xdit"],
            description="Takes the place of Load Diffusion Model, and spreads each sample over "
            "several GPUs. Lossless. With one GPU it loads the model plainly.",
            inputs=[
                io.Combo.Input(
                    "unet_name",
                    options=_model_names(),
                    tooltip="A diffusion model, as safetensors or GGUF, or an all-in-one "
                    "checkpoint, of which it loads only the diffusion model.",
                ),
                io.Combo.Input(
                    "weight_dtype",
                    options=list(WEIGHT_DTYPES),
                    tooltip="As in Load Diffusion Model.",
                ),
                io.String.Input(
                    "devices",
                    default="auto",
                    tooltip="'auto' for every GPU, or a list such as 'cuda:0,cuda:1' or "
                    "'cpu,cpu'. Each entry gets a worker process. 'ray' or 'ray:4' takes the GPUs "
                    "of the Ray cluster in the server's RAY_ADDRESS.",
                ),
                io.Combo.Input(
                    "layout",
                    options=list(LAYOUTS),
                    default="auto",
                    optional=True,
                    advanced=True,
                    tooltip="How attention is divided. 'auto' takes CFG parallel where it is "
                    "faster, then Ulysses as far as the heads divide evenly, then Ring.",
                ),
                io.Boolean.Input(
                    "cfg_parallel",
                    default=False,
                    optional=True,
                    tooltip="Above cfg 1, run cond and uncond at once, each on half of the "
                    "devices, whatever the layout. Two devices then need no NCCL, as on Windows.",
                ),
                timeout_input("one model call"),
                io.Combo.Input(
                    "weights",
                    options=list(WEIGHTS),
                    default=REPLICATED,
                    optional=True,
                    tooltip="'replicated': each device holds the whole model. 'sharded': each "
                    "holds its share, for a model larger than one card. 'auto' chooses between "
                    "those. 'tensor_parallel' divides the layers, for short sequences.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="A model for any sampler, LoRA loader or cache.")],
        )

    @classmethod
    def execute(
        cls,
        unet_name: str,
        weight_dtype: str = "default",
        devices: str = "auto",
        layout: str = "auto",
        cfg_parallel: bool = False,
        timeout: int = DEFAULT_TIMEOUT,
        weights: str = REPLICATED,
    ) -> io.NodeOutput:
        file = ModelFile(_path_of(unet_name), dict(WEIGHT_DTYPES[weight_dtype]))
        if is_gguf(file.path) and file.options:
            raise ValueError("A GGUF file is quantised already. Set weight_dtype to 'default'.")
        worthwhile = has_nccl() or cfg_parallel or weights in (SHARDED, TENSOR_PARALLEL)
        chosen, why_not = choose_devices(devices, gpu_count(), worthwhile)
        if chosen:
            show_activity(
                journal.executing_node(), "Starting the workers, and opening the model in each…"
            )
            require_distributed("Sequence-Parallel Loader")
            # Here, so that the other nodes load without torch.distributed.
            from ...runtime.parallel.host.arrangement import Settings
            from ...runtime.parallel.host.proxy import load_in_workers

            model = load_in_workers(file, chosen, Settings(layout, cfg_parallel, timeout, weights))
            message = _description(model.model.remote)
        else:
            model, message = file.load(), f"Loaded plainly, with no workers: {why_not}"
        logging.getLogger("slipstream").info("Slipstream Sequence-Parallel Loader: %s", message)
        return io.NodeOutput(model, ui={"slipstream_note": [message]})


def _model_names() -> list[str]:
    found = [name for folder in FOLDERS for name in folder_paths.get_filename_list(folder)]
    for folder in folder_paths.get_folder_paths(FOLDERS[0]):  # ComfyUI itself lists no GGUF file
        found += sorted(filter(is_gguf, folder_paths.recursive_search(folder, [".git"])[0]))
    return list(dict.fromkeys(found))


def _path_of(name: str) -> str:
    paths = (folder_paths.get_full_path(folder, name) for folder in FOLDERS)
    return next(filter(None, paths), None) or folder_paths.get_full_path_or_raise(FOLDERS[0], name)


def _description(remote: "RemoteModel") -> str:
    from ...runtime.parallel.host.arrangement import gigabytes

    devices, arrangement = remote.devices, remote.arrangement
    holding = {
        REPLICATED: "Each holds all the weights",
        SHARDED: "Each holds its share of the weights",
        TENSOR_PARALLEL: "Each holds its part of the attention and MLP layers",
    }
    sentences = [
        f"Ready. {len(devices)} workers ({', '.join(devices)}) share each step.",
        f"{holding[arrangement.weights]}, about {gigabytes(arrangement.size)}.",
        arrangement.note,
        f"The layout is {arrangement.whole}: {arrangement.whole.in_words()}.",
    ]
    if arrangement.split:
        sentences.append("Above cfg 1, half of them take the prompt and half the negative prompt.")
    if devices[0].startswith("cuda") and not has_nccl():
        sentences.append(WITHOUT_NCCL)
    return " ".join(filter(None, sentences))
